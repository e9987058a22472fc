//! An edge, two hubs and three workers under load, with a fault in every round. `FAILOVER_ROUNDS=100` runs for longer.

use std::collections::{BTreeSet, HashMap};
use std::io::Write;
use std::net::{Ipv4Addr, TcpStream};
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;
use std::time::{Duration, Instant};

use hikyaku_blackbox::{Broker, Login, Postgres, Signal, Version, eventually, run};
use rumqttc::{Packet, PubAck, PubComp, PubRec, PubRel, Publish, QoS};

use crate::tap::{Cut, Tap};
use crate::wire::Wire;
use crate::{EXPIRE, HIKYAKU, is_active, subscribe_at_any};

const TOPICS: [(&str, QoS); 2] = [("load/1", QoS::AtLeastOnce), ("load/2", QoS::ExactlyOnce)];
const WORKERS: [&str; 3] = ["worker1", "worker2", "worker3"];
/// How far a publisher may be ahead of the workers.
const LEAD: usize = 1_000;
/// How many messages a publisher sends at once.
const BURST: usize = 50;

/// Notes each commit of a hub that was not the last to claim the store.
const AUDIT: &str = "
    CREATE TABLE claimant AS SELECT ''::text AS hub;
    CREATE TABLE intrusions (hub text, last_commit bigint);
    GRANT ALL ON claimant, intrusions TO hub;
    CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        IF NEW.token <> OLD.token THEN
            UPDATE claimant SET hub = current_setting('application_name');
        ELSIF (SELECT hub FROM claimant) NOT IN ('', current_setting('application_name')) THEN
            INSERT INTO intrusions VALUES (current_setting('application_name'), NEW.last_commit);
        END IF;
        RETURN NEW;
    END $$;
    CREATE TRIGGER audit AFTER UPDATE ON hikyaku_stores FOR EACH ROW EXECUTE FUNCTION audit()";

#[derive(Clone, Copy, Debug)]
enum Fault {
    KillHub,
    FreezeHub,
    CutCommit,
    /// The lease runs out while its holder still trusts it, as when the database's clock jumps ahead.
    ExpireLease,
    KillDatabase,
    PromoteReplica,
}

const FAULTS: [Fault; 6] = [
    Fault::KillHub,
    Fault::FreezeHub,
    Fault::CutCommit,
    Fault::ExpireLease,
    Fault::KillDatabase,
    Fault::PromoteReplica,
];

/// What the clients have seen. Each array has an entry for each topic.
#[derive(Default)]
struct Tally {
    /// All numbers below this one have been published.
    sent: [AtomicUsize; 2],
    /// How often each number has reached a worker.
    received: [Mutex<HashMap<usize, u32>>; 2],
    stops_publishing: AtomicBool,
    stops_working: AtomicBool,
}

impl Tally {
    fn sent(&self) -> [usize; 2] {
        self.sent.each_ref().map(|sent| sent.load(Relaxed))
    }

    /// Waits until the workers have every number below these.
    #[track_caller]
    fn wait_for(&self, totals: [usize; 2]) {
        for (received, total) in self.received.iter().zip(totals) {
            let mut next = 0;
            eventually(&format!("the first {total} messages, some of which may be lost"), || {
                let received = received.lock().unwrap();
                next = (next..total).find(|number| !received.contains_key(number)).unwrap_or(total);
                next == total
            });
        }
    }

    /// Waits for all that has been sent, and then for some that has not.
    #[track_caller]
    fn wait_for_progress(&self) {
        self.wait_for(self.sent().map(|sent| sent + BURST));
    }
}

/// Ends the clients' threads, also when the test fails.
struct Stop<'a>(&'a Tally);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.stops_publishing.store(true, Relaxed);
        self.0.stops_working.store(true, Relaxed);
    }
}

fn publish(edge: Login, index: usize, tally: &Tally) {
    let ((topic, qos), (mut wire, _)) = (TOPICS[index], Wire::connect(edge));
    while !tally.stops_publishing.load(Relaxed) {
        let first = tally.sent[index].load(Relaxed);
        if first > tally.received[index].lock().unwrap().len() + LEAD {
            thread::sleep(Duration::from_millis(5));
            continue;
        }
        for (pkid, number) in (1..).zip(first..first + BURST) {
            wire.send(Packet::Publish(Publish { pkid, ..Publish::new(topic, qos, format!("{number:100}")) }));
        }
        let mut finished = 0;
        while finished < BURST {
            match wire.next().expect("the edge answers") {
                Packet::PubRec(PubRec { pkid }) => wire.send(Packet::PubRel(PubRel::new(pkid))),
                _ => finished += 1,
            }
        }
        tally.sent[index].store(first + BURST, Relaxed);
    }
}

/// Tries the hubs in turn, and leaves one that is silent for a second.
fn work(id: &str, ports: [u16; 2], tally: &Tally) {
    let mut unreleased = BTreeSet::new();
    for port in ports.into_iter().cycle().take_while(|_| !tally.stops_working.load(Relaxed)) {
        thread::sleep(Duration::from_millis(20));
        let Ok(mut stream) = TcpStream::connect((Ipv4Addr::LOCALHOST, port)) else { continue };
        stream.set_read_timeout(Some(Duration::from_secs(1))).unwrap();
        stream.set_nodelay(true).unwrap();
        stream.write_all(&Login::new(port, id).persistent().version(Version::V311).encode()).ok();
        let mut wire = Wire::new(stream);
        while let Some(packet) = wire.next() {
            match packet {
                Packet::ConnAck(answer) => assert!(answer.session_present, "{id} has lost its session"),
                Packet::Publish(Publish { qos, pkid, payload, topic, .. }) => {
                    let index = TOPICS.iter().position(|known| *known == (&*topic, qos)).unwrap();
                    if qos == QoS::AtLeastOnce || unreleased.insert(pkid) {
                        let number = str::from_utf8(&payload).unwrap().trim().parse().unwrap();
                        *tally.received[index].lock().unwrap().entry(number).or_default() += 1;
                    }
                    wire.send(
                        [Packet::PubAck(PubAck::new(pkid)), Packet::PubRec(PubRec::new(pkid))][index].clone(),
                    );
                }
                Packet::PubRel(PubRel { pkid }) => {
                    unreleased.remove(&pkid);
                    wire.send(Packet::PubComp(PubComp::new(pkid)));
                }
                other => panic!("{other:?} came to a worker"),
            }
        }
    }
}

struct Pair {
    hubs: [Broker; 2],
    taps: [Tap; 2],
    primary: Postgres,
    replica: Postgres,
}

impl Pair {
    fn start() -> Self {
        let (primary, mut replica) = (Postgres::start("max_wal_size = 64MB"), Postgres::unmade());
        replica.follow(&primary);
        for server in [&primary, &replica] {
            server.set("synchronous_standby_names", "*");
        }
        let tap = Tap::default();
        let taps = [tap.sibling(), tap];
        let hubs = [0, 1].map(|index| {
            let url =
                Postgres::url_through(&[&primary, &replica].map(|it| taps[index].listen(it.port.number)));
            // The queue's head is small, so that most messages are loaded from the database.
            HIKYAKU.start(&format!(
                "persistence_url {url}?sslmode=disable&application_name=hub{index}
                 persistence_lease 2
                 connection_messages false
                 max_memory_queue_bytes 20000
                 share_group work load/#
                 share_max_attempts 1000"
            ))
        });
        eventually("the tables", || hubs.iter().any(is_active));
        primary.sql(AUDIT);
        Self { hubs, taps, primary, replica }
    }

    fn active(&self) -> usize {
        let mut active = None;
        eventually("one hub to serve", || {
            active = self.hubs.iter().position(is_active).filter(|&index| !is_active(&self.hubs[1 - index]));
            active.is_some()
        });
        active.unwrap()
    }

    fn cause(&mut self, fault: Fault, round: usize) {
        let active = self.active();
        let ([hub, standby], tap) =
            (self.hubs.get_disjoint_mut([active, 1 - active]).unwrap(), &self.taps[active]);
        let wait_for_standby = || eventually("the standby to take over", || is_active(standby));
        match fault {
            Fault::KillHub => {
                hub.stop(Signal::KILL);
                wait_for_standby();
                hub.start();
            }
            Fault::FreezeHub => {
                hub.process().signal(Signal::STOP);
                wait_for_standby();
                hub.process().signal(Signal::CONT);
            }
            Fault::CutCommit => {
                for cut in [Cut::After, Cut::Before, Cut::Silently, Cut::After] {
                    tap.arm(cut);
                    tap.wait_for_cut();
                }
            }
            Fault::ExpireLease => {
                tap.hold_lease(true);
                self.primary.sql(EXPIRE);
                wait_for_standby();
                eventually("the old holder to stop", || !is_active(hub));
                tap.hold_lease(false);
            }
            Fault::KillDatabase => {
                self.primary.kill();
                // Every other time it stays away for longer than the lease.
                if round / FAULTS.len() % 2 == 1 {
                    eventually("the hub to stop", || !is_active(hub));
                }
                self.primary.restart();
            }
            Fault::PromoteReplica => {
                self.primary.kill();
                self.replica.promote();
                std::mem::swap(&mut self.primary, &mut self.replica);
                self.replica.follow(&self.primary);
            }
        }
    }

    fn check(&self) {
        assert_eq!(self.primary.sql("SELECT * FROM intrusions"), "", "two hubs have both committed");
        for log in self.hubs.iter().map(Broker::log) {
            for alarm in ["GONE BACK", "may have gone back", "has lost", "panicked"] {
                assert!(!log.contains(alarm), "a hub has logged {alarm:?}");
            }
        }
    }
}

#[test]
#[ignore = "needs postgresql"]
fn nothing_acknowledged_is_lost_no_qos_2_is_doubled_and_only_one_hub_commits() {
    let rounds = std::env::var("FAILOVER_ROUNDS").map_or(FAULTS.len(), |rounds| rounds.parse().unwrap());
    let (mut pair, tally) = (Pair::start(), &Tally::default());
    let ports = pair.hubs.each_ref().map(Broker::port);
    for id in WORKERS {
        subscribe_at_any(&pair.hubs.each_ref(), id, "$share/work/load/#");
    }
    let edge = HIKYAKU.start(&format!(
        "connection hub
         address 127.0.0.1:{} 127.0.0.1:{}
         round_robin true
         restart_timeout 1
         topic load/# out 2",
        ports[0], ports[1]
    ));
    thread::scope(|scope| {
        let _stop = Stop(tally);
        for id in WORKERS {
            scope.spawn(move || work(id, ports, tally));
        }
        let publishers = [0, 1].map(|index| (index, edge.client(TOPICS[index].0)));
        let publishers = publishers.map(|(index, login)| scope.spawn(move || publish(login, index, tally)));
        tally.wait_for_progress();
        for (round, &fault) in FAULTS.iter().cycle().take(rounds).enumerate() {
            thread::sleep(Duration::from_millis(fastrand::u64(..200)));
            let start = Instant::now();
            pair.cause(fault, round);
            pair.check();
            tally.wait_for_progress();
            pair.check();
            println!("round {}: {fault:?}, {:.1?}", round + 1, start.elapsed());
        }
        tally.stops_publishing.store(true, Relaxed);
        publishers.into_iter().for_each(|publisher| publisher.join().unwrap());
        tally.wait_for(tally.sent());
        // Once no queue holds anything, no second copy can be on its way.
        eventually("the edge's queue to empty", || {
            let (_, listing) = run(&mut edge.command(&["store", "inspect", "-c", "broker.conf"]));
            listing.lines().any(|line| line.split_whitespace().skip(1).eq(["bridge", "0", "0", "0", "hub"]))
        });
        pair.primary.wait_until("SELECT count(*) = 0 FROM hikyaku_runs");
    });
    let doubled =
        |index: usize| tally.received[index].lock().unwrap().values().filter(|&&times| times > 1).count();
    assert_eq!(doubled(1), 0, "QoS 2 messages were doubled");
    println!("{rounds} rounds, {:?} messages at QoS 1 and 2, {} doubled at QoS 1", tally.sent(), doubled(0));
}
