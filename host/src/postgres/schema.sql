-- Version 1 of the tables. docs/store-format.md explains them. A released version never changes.

CREATE TABLE hikyaku_schema (version integer PRIMARY KEY);
INSERT INTO hikyaku_schema VALUES (1);

CREATE TABLE hikyaku_leases (
    name text PRIMARY KEY,
    holder bigint,
    holder_name text NOT NULL DEFAULT '',
    expires timestamptz NOT NULL DEFAULT '-infinity'
);

CREATE TABLE hikyaku_stores (
    id integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    name text NOT NULL UNIQUE,
    format integer NOT NULL DEFAULT 0,
    token bigint NOT NULL DEFAULT 0,
    claimed_at_commit bigint NOT NULL DEFAULT 0,
    last_commit bigint NOT NULL DEFAULT 0,
    last_id bigint NOT NULL DEFAULT 0,
    broker_time bigint NOT NULL DEFAULT 0,
    wall_time bigint NOT NULL DEFAULT 0,
    is_incomplete boolean NOT NULL DEFAULT false,
    is_restored boolean NOT NULL DEFAULT false,
    written_by xid,
    timeline integer,
    replicated_at timestamptz
);

CREATE TABLE hikyaku_records (
    store integer,
    key_hash bytea,
    key bytea NOT NULL,
    value bytea NOT NULL,
    PRIMARY KEY (store, key_hash)
) WITH (autovacuum_vacuum_scale_factor = 0.05);

CREATE TABLE hikyaku_queues (
    store integer,
    queue bigint,
    block bigint,
    generation bigint NOT NULL,
    unsettled bytea NOT NULL,
    PRIMARY KEY (store, queue, block)
) WITH (fillfactor = 50);

CREATE TABLE hikyaku_runs (
    store integer,
    generation bigint,
    last_position bigint,
    first_position bigint NOT NULL,
    bytes bigint NOT NULL,
    items bytea NOT NULL,
    messages bytea NOT NULL,
    PRIMARY KEY (store, generation, last_position)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_cost_delay = 0);

CREATE TABLE hikyaku_shared (
    store integer,
    id bigint,
    users integer NOT NULL,
    message bytea NOT NULL,
    PRIMARY KEY (store, id)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_cost_delay = 0);

-- Most messages are deleted within moments, so compressing them would be wasted work.
ALTER TABLE hikyaku_runs ALTER messages SET STORAGE EXTERNAL;
ALTER TABLE hikyaku_shared ALTER message SET STORAGE EXTERNAL;
