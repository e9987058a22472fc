//! Each option sets its own field, and no other.

use std::time::Duration;

use hikyaku_core::codec::{QoS, Version};
use hikyaku_core::config::{self as rules, Address, Restart, Secret, StartType, Strategy, WhenFull};
use hikyaku_core::log::{Level, Levels};
use hikyaku_host::config::*;
use hikyaku_host::log::{Destination, LogFormat, Timestamp};

use crate::{BRIDGE, assert_has, error, notes, settings};

/// Lines, and the change that they make.
type Cases<'a, T> = &'a [(&'a str, fn(&mut T))];

fn check<T>(base: &str, part: fn(&mut Settings) -> &mut T, cases: Cases<'_, T>) {
    for (lines, change) in cases {
        let mut expected = settings(base);
        change(part(&mut expected));
        assert_eq!(settings(&format!("{base}\n{lines}")), expected, "{lines}");
    }
}

fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

fn some<T: for<'a> From<&'a str>>(text: &str) -> Option<T> {
    Some(text.into())
}

#[test]
fn an_empty_file_means_the_defaults() {
    assert_eq!(settings(""), Settings::default());
    assert!(Settings::default().is_local_only());
}

#[test]
fn options_of_the_process() {
    let cases: Cases<'_, Settings> = &[
        ("user mq", |s| s.user = some("mq")),
        ("pid_file /run/a b.pid", |s| s.pid_file = some("/run/a b.pid")),
        ("set_tcp_nodelay false", |s| s.tcp_nodelay = false),
        ("persistence false", |s| s.persistence.enabled = false),
        ("retained_persistence 0", |s| s.persistence.enabled = false),
        ("persistence_location /data/", |s| s.persistence.location = some("/data/")),
        ("persistence_file old.db", |s| s.persistence.file = "old.db".into()),
        ("persistence_sync 30", |s| s.persistence.sync_interval = Some(secs(30))),
        ("log_dest stdout\nlog_dest stdout", |s| s.log.destinations = vec![Destination::Stdout]),
        ("log_dest syslog\nlog_dest topic", |s| {
            s.log.destinations = vec![Destination::Syslog, Destination::Topic]
        }),
        ("log_dest file C:\\a b\\#.log", |s| {
            s.log.destinations = vec![Destination::File("C:\\a b\\#.log".into())]
        }),
        ("log_dest stdout\nlog_dest none", |s| s.log.destinations.clear()),
        ("log_format json", |s| s.log.format = LogFormat::Json),
        ("log_timestamp false", |s| s.log.timestamp = false),
        ("log_timestamp_format %F %T", |s| s.log.timestamp_format = Timestamp::format("%F %T").unwrap()),
        ("log_facility 5", |s| s.log.facility = Some(5)),
    ];
    check("", |settings| settings, cases);
}

#[test]
fn options_of_the_broker() {
    let cases: Cases<'_, rules::Config> = &[
        ("clientid_prefixes secure-", |c| c.clientid_prefixes = some("secure-")),
        ("check_retain_source false", |c| c.check_retain_source = false),
        ("retain_available false", |c| c.retain_available = false),
        ("retain_expiry_interval 3", |c| c.retain_expiry_interval = secs(180)),
        ("queue_qos0_messages true", |c| c.queue_qos0_messages = true),
        ("upgrade_outgoing_qos 1", |c| c.upgrade_outgoing_qos = true),
        ("allow_duplicate_messages false", |c| c.allow_duplicate_messages = false),
        ("persistent_client_expiration 9s", |c| c.persistent_client_expiration = Some(secs(9))),
        ("persistent_client_expiration 2h", |c| c.persistent_client_expiration = Some(secs(7200))),
        ("persistent_client_expiration 1d", |c| c.persistent_client_expiration = Some(secs(86_400))),
        ("persistent_client_expiration 1w", |c| c.persistent_client_expiration = Some(secs(604_800))),
        ("persistent_client_expiration 2m", |c| c.persistent_client_expiration = Some(secs(5_184_000))),
        ("persistent_client_expiration 1y", |c| c.persistent_client_expiration = Some(secs(31_536_000))),
        ("retry_interval 20", |c| c.retry_interval = Some(secs(20))),
        ("sys_interval 0", |c| c.sys_interval = None),
        ("log_type all", |c| c.log_types = Levels::ALL),
        ("log_type debug\nlog_type error", |c| {
            c.log_types = Levels::NONE.with(Level::Debug).with(Level::Error)
        }),
        ("log_type all\nlog_type none\nlog_type subscribe", |c| {
            c.log_types = Levels::NONE.with(Level::Subscribe)
        }),
        ("connection_messages false", |c| c.connection_messages = false),
        ("share_strategy sticky_topic # remark", |c| c.sharing.defaults.strategy = Strategy::StickyTopic),
        ("share_strategy sticky_publisher", |c| c.sharing.defaults.strategy = Strategy::StickyPublisher),
        ("share_ack_timeout 0", |c| c.sharing.defaults.ack_timeout = None),
        ("share_max_attempts 3", |c| c.sharing.defaults.max_attempts = 3),
        ("share_retry_delay 2\t60 # remark", |c| {
            c.sharing.defaults.retry_delay = rules::RetryDelay { base: secs(2), cap: secs(60) }
        }),
        ("share_retry_delay 5 5 g", |c| {
            let retry_delay = rules::RetryDelay { base: secs(5), cap: secs(5) };
            c.sharing.by_name =
                vec![("g".into(), rules::ShareSettings { retry_delay, ..Default::default() })];
        }),
        ("share_retry_refused true", |c| c.sharing.defaults.retry_refused = true),
        ("share_max_inflight_messages 1", |c| c.sharing.defaults.max_inflight_messages = Some(1)),
        ("share_sticky_levels 2", |c| c.sharing.defaults.sticky_levels = Some(2)),
        ("share_max_queued_bytes 5000000000", |c| c.sharing.defaults.max_queued_bytes = 5_000_000_000),
        ("share_queue_full drop_oldest", |c| c.sharing.defaults.queue_full = WhenFull::DropOldest),
        ("share_queue_full refuse", |c| c.sharing.defaults.queue_full = WhenFull::Refuse),
        ("share_group g my jobs/#\nshare_group g my jobs/#", |c| {
            c.sharing.declared = vec![rules::DeclaredGroup { name: "g".into(), filter: "my jobs/#".into() }];
        }),
    ];
    check("", |settings| &mut settings.broker, cases);
}

#[test]
fn settings_for_a_share_name_inherit_the_defaults_wherever_those_stand() {
    let text = "share_max_attempts 9\nshare_max_attempts 2 a\nshare_ack_timeout 7 b\nshare_ack_timeout 8";
    let sharing = settings(text).broker.sharing;
    let of = |name: &[u8]| (sharing.settings(name).max_attempts, sharing.settings(name).ack_timeout.unwrap());
    assert_eq!([of(b"a"), of(b"b"), of(b"other")], [(2, secs(8)), (9, secs(7)), (9, secs(8))]);
}

#[test]
fn limits() {
    let cases: Cases<'_, rules::Limits> = &[
        ("memory_limit 1000000", |l| l.memory_limit = 1_000_000),
        ("max_packet_size 0x100", |l| l.max_packet_size = 256),
        ("max_connect_size 0100", |l| l.max_connect_size = 64),
        ("message_size_limit 5", |l| l.message_size_limit = Some(5)),
        ("max_property_bytes 5", |l| l.max_property_bytes = 5),
        ("max_topic_levels 5", |l| l.max_topic_levels = 5),
        ("max_subscriptions 5", |l| l.max_subscriptions = 5),
        ("max_retained_bytes 5", |l| l.max_retained_bytes = Some(5)),
        ("max_inflight_messages 5", |l| (l.max_inflight_messages, l.receive_maximum) = (5, 5)),
        ("max_inflight_messages 0", |l| (l.max_inflight_messages, l.receive_maximum) = (65535, 65535)),
        ("receive_maximum 7\nmax_inflight_messages 5", |l| {
            (l.max_inflight_messages, l.receive_maximum) = (5, 7)
        }),
        ("max_inflight_bytes 5", |l| l.max_inflight_bytes = Some(5)),
        ("max_queued_messages 5", |l| l.max_queued_messages = Some(5)),
        ("max_queued_messages 5\nmax_queued_messages -1", |l| l.max_queued_messages = None),
        ("max_queued_bytes 5", |l| l.max_queued_bytes = Some(5)),
        ("max_session_bytes 5", |l| l.max_session_bytes = 5),
        ("max_qos0_bytes 5", |l| l.max_qos0_bytes = 5),
        ("max_memory_queue_bytes 5", |l| l.max_memory_queue_bytes = 5),
        ("global_max_connections 5", |l| l.global_max_connections = Some(5)),
        ("global_max_clients 5", |l| l.global_max_clients = 5),
        ("max_pending_logins 5", |l| l.max_pending_logins = 5),
        ("connect_timeout 5", |l| l.connect_timeout = secs(5)),
        ("max_keepalive 5", |l| l.max_keepalive = Some(5)),
    ];
    check("", |settings| &mut settings.broker.limits, cases);
}

#[test]
fn options_of_a_listener() {
    let cases: Cases<'_, Listener> = &[
        ("protocol websockets", |l| l.protocol = Protocol::Websockets),
        ("protocol http_api", |l| l.protocol = Protocol::HttpApi),
        ("socket_domain ipv4", |l| l.socket_domain = Some(Family::Ipv4)),
        ("socket_domain ipv6", |l| l.socket_domain = Some(Family::Ipv6)),
        ("bind_interface eth1", |l| l.bind_interface = some("eth1")),
        ("websockets_origin a\nwebsockets_origin b", |l| l.websockets_origins = vec!["a".into(), "b".into()]),
        ("accept_protocol_versions 3, 5", |l| {
            l.rules.accept_protocol_versions = vec![Version::V31, Version::V5]
        }),
        ("accept_protocol_versions 4 # only", |l| l.rules.accept_protocol_versions = vec![Version::V311]),
        ("max_connections 5", |l| l.rules.max_connections = Some(5)),
        ("max_qos 1", |l| l.rules.max_qos = QoS::AtLeastOnce),
        ("maximum_qos 0", |l| l.rules.max_qos = QoS::AtMostOnce),
        ("max_topic_alias 0", |l| (l.rules.max_topic_alias, l.rules.more_aliases_for_edges) = (0, false)),
        ("max_topic_alias_broker 5", |l| {
            (l.rules.max_topic_alias_broker, l.rules.more_aliases_for_edges) = (5, false)
        }),
        ("mount_point site/", |l| l.rules.mount_point = "site/".into()),
        ("use_username_as_clientid true", |l| l.rules.use_username_as_clientid = true),
        ("allow_anonymous true", |l| l.rules.allow_anonymous = true),
        ("listener_allow_anonymous true\nallow_anonymous false", |l| l.rules.allow_anonymous = true),
        ("listener_allow_anonymous false\nallow_anonymous true", |l| l.rules.allow_anonymous = false),
        ("allow_zero_length_clientid false", |l| l.rules.allow_zero_length_clientid = false),
        ("auto_id_prefix a-", |l| l.rules.auto_id_prefix = "a-".into()),
        ("listener_auto_id_prefix l-\nauto_id_prefix a-", |l| l.rules.auto_id_prefix = "l-".into()),
        ("password_file a\npassword_file b", |l| l.password_file = some("b")),
        ("acl_file a", |l| l.acl_file = some("a")),
    ];
    check("listener 1", |settings| &mut settings.listeners[0], cases);
}

#[test]
fn options_of_a_listeners_tls() {
    let base = "listener 1\ncertfile cert\nkeyfile key\ncafile ca\nrequire_certificate true";
    let (certfile, keyfile) = ("cert".into(), "key".into());
    let tls = ListenerTls {
        certfile,
        keyfile,
        cafile: some("ca"),
        require_certificate: true,
        ..Default::default()
    };
    assert_eq!(settings(base).listeners[0].tls, Some(tls));
    let cases: Cases<'_, ListenerTls> = &[
        ("capath folder", |t| t.capath = some("folder")),
        ("crlfile crl", |t| t.crlfile = some("crl")),
        ("tls_version tlsv1.3", |t| t.min_version = TlsVersion::V13),
        ("tls_version tlsv1.1", |t| t.min_version = TlsVersion::V12),
        ("disable_client_cert_date_checks true", |t| t.disable_client_cert_date_checks = true),
        ("use_subject_as_username true", |t| t.identity = Some(Identity::Subject)),
        ("use_identity_as_username 1\nuse_subject_as_username 1", |t| {
            t.identity = Some(Identity::CommonName)
        }),
    ];
    check(base, |settings| settings.listeners[0].tls.as_mut().unwrap(), cases);
}

#[test]
fn options_of_a_bridge() {
    let cases: Cases<'_, rules::Bridge> = &[
        ("round_robin true", |b| b.round_robin = true),
        ("remote_clientid a", |b| (b.remote_clientid, b.local_clientid) = ("a".into(), "local.a".into())),
        ("local_clientid b\nclientid a", |b| {
            (b.remote_clientid, b.local_clientid) = ("a".into(), "b".into())
        }),
        ("remote_username u/?v=1", |b| b.remote_username = some("u/?v=1")),
        ("username u\npassword \"a b\" #c", |b| {
            (b.remote_username, b.remote_password) = (some("u"), Some(Secret::new("\"a b\" #c")));
        }),
        ("local_username u", |b| b.local_username = some("u")),
        ("local_password p", |b| b.local_password = Some(Secret::new("p"))),
        ("bridge_protocol_version mqttv31", |b| b.protocol_version = Some(Version::V31)),
        ("bridge_protocol_version mqttv311", |b| b.protocol_version = Some(Version::V311)),
        ("bridge_protocol_version mqttv50", |b| b.protocol_version = Some(Version::V5)),
        ("try_private false", |b| b.try_private = false),
        ("cleansession true", |b| b.cleansession = true),
        ("local_cleansession true", |b| b.local_cleansession = true),
        ("keepalive_interval 120", |b| b.keepalive_interval = 120),
        ("keepalive_interval 1", |b| b.keepalive_interval = 5),
        ("start_type lazy", |b| b.start_type = StartType::Lazy),
        ("start_type once", |b| b.start_type = StartType::Once),
        ("restart_timeout 010 # decimal", |b| b.restart_timeout = Restart::fixed(secs(10))),
        ("restart_timeout 0", |b| b.restart_timeout = Restart::fixed(secs(1))),
        ("restart_timeout 5 9999", |b| b.restart_timeout.cap = secs(7200)),
        ("restart_timeout 1 2 3", |b| {
            b.restart_timeout = Restart { base: secs(1), cap: secs(2), stable: secs(3) }
        }),
        ("threshold 0", |b| b.threshold = 1),
        ("idle_timeout 5", |b| b.idle_timeout = secs(5)),
        ("topic x in 2 L/\ntopic x in 2 L/", |b| b.rules.push("x in 2 L/".parse().unwrap())),
        ("bridge_attempt_unsubscribe false", |b| b.attempt_unsubscribe = false),
        ("notifications false", |b| b.notifications = false),
        ("notifications_local_only true", |b| b.notifications_local_only = true),
        ("notification_topic link/state", |b| b.notification_topic = some("link/state")),
        ("bridge_outgoing_retain false", |b| b.outgoing_retain = false),
        ("bridge_max_packet_size 500", |b| b.max_packet_size = Some(500)),
        ("bridge_max_topic_alias 0", |b| b.max_topic_alias = Some(0)),
        ("bridge_compression true", |b| b.compression = true),
        ("bridge_receive_maximum 5", |b| b.receive_maximum = Some(5)),
        ("bridge_session_expiry_interval 0xFFFFFFFF", |b| b.session_expiry_interval = Some(u32::MAX)),
        ("bridge_max_inflight_messages 5", |b| b.max_inflight_messages = Some(5)),
        ("bridge_max_queued_bytes 5", |b| b.max_queued_bytes = Some(5)),
        ("bridge_queue_full drop_oldest", |b| b.queue_full = WhenFull::DropOldest),
        ("bridge_queue_full refuse", |b| b.queue_full = WhenFull::Refuse),
        ("bridge_reload_type immediate", |b| b.reload_immediately = true),
    ];
    check(BRIDGE, |settings| &mut settings.bridges[0].rules, cases);
}

#[test]
fn a_bridge_is_named_after_the_host_by_default() {
    let bridge = settings(BRIDGE).bridges.remove(0).rules;
    let id = format!("{}.up", nix::unistd::gethostname().unwrap().display());
    assert_eq!((bridge.local_clientid, bridge.remote_clientid), (format!("local.{id}"), id));
}

#[test]
fn options_of_a_bridges_socket_and_tls() {
    fn tls(bridge: &mut Bridge) -> &mut BridgeTls {
        bridge.tls.get_or_insert_default()
    }
    let cases: Cases<'_, Bridge> = &[
        ("bridge_bind_address ::1", |b| b.socket.bind_address = "::1".parse().ok()),
        ("bridge_tcp_user_timeout 2000", |b| b.socket.tcp_user_timeout = Some(secs(2))),
        ("bridge_tcp_keepalive 1 2 3", |b| {
            b.socket.tcp_keepalive = Some(TcpKeepalive { idle: secs(1), interval: secs(2), count: 3 });
        }),
        ("remote_username u\nremote_password_file my token", |b| {
            (b.rules.remote_username, b.password_file) = (some("u"), some("my token"))
        }),
        ("bridge_cafile ca", |b| tls(b).cafile = some("ca")),
        ("bridge_capath ca", |b| tls(b).capath = some("ca")),
        ("bridge_tls_use_os_certs true", |b| tls(b).use_os_certs = true),
        ("bridge_certfile c\nbridge_keyfile k", |b| {
            (tls(b).certfile, tls(b).keyfile, tls(b).use_os_certs) = (some("c"), some("k"), true);
        }),
    ];
    check(BRIDGE, |settings| &mut settings.bridges[0], cases);
    let cases: Cases<'_, BridgeTls> = &[
        ("bridge_certfile c\nbridge_keyfile k", |t| (t.certfile, t.keyfile) = (some("c"), some("k"))),
        ("bridge_insecure true", |t| t.insecure = true),
        ("bridge_tls_version tlsv1.3", |t| t.min_version = TlsVersion::V13),
        ("bridge_alpn x-amzn-mqtt-ca", |t| t.alpn = some("x-amzn-mqtt-ca")),
    ];
    check(&format!("{BRIDGE}bridge_cafile ca"), |settings| tls(&mut settings.bridges[0]), cases);
}

#[test]
fn addresses_of_a_bridge() {
    let text = "connection c\ntopic t\naddresses a b:1 ::1:2 [::1]:3 [::1] fe80::a 10.0.0.1:4 #c d";
    let expected =
        [("a", 1883), ("b", 1), ("::1", 2), ("::1", 3), ("::1", 1883), ("fe80::a", 1883), ("10.0.0.1", 4)];
    let expected = expected.map(|(host, port)| Address { host: host.into(), port });
    assert_eq!(settings(text).bridges[0].rules.addresses, expected);
    for bad in ["a:0", "a:65536", "a:", ":1", "a:b", "a,b", "mqtt://a", "[::1"] {
        assert_has(&error(&format!("connection c\naddress {bad}")), ":2: `address`: expected HOST");
    }
}

#[test]
fn websocket_addresses_of_a_bridge() {
    let bridge = |words: &str| settings(&format!("connection c\ntopic t\naddress {words}")).bridges.remove(0);
    for (url, address, path, is_encrypted) in [
        ("ws://a", "a:80", "/", false),
        ("WSS://a/mqtt # a comment", "a:443", "/mqtt", true),
        ("wss://[::1]:8/a/b?c=d://e", "[::1]:8", "/a/b?c=d://e", true),
        ("ws://a?b", "a:80", "/?b", false),
    ] {
        let Bridge { rules, websockets, tls, .. } = bridge(url);
        assert_eq!((&*rules.addresses[0].to_string(), &*websockets[&rules.addresses[0]]), (address, path));
        assert_eq!(tls.map(|tls| tls.use_os_certs), is_encrypted.then_some(true));
    }
    assert!(!bridge("a:8883 wss://a\nbridge_cafile ca").tls.unwrap().use_os_certs);
    for (words, cause) in [
        ("ws://", "expected HOST"),
        ("wss://user:s3cret@a/", "expected HOST"),
        ("ws://a/s3cret#b", "expected HOST"),
        ("ws://a/é", "expected HOST"),
        ("ws://a/s3cret ws://a/b", "a:80 is given twice"),
        ("a:443 wss://a", "a:443 is given twice"),
        ("ws://a wss://b", "must be `wss://`"),
        ("ws://a\nbridge_cafile ca", "must be `wss://`"),
    ] {
        let error = error(&format!("connection c\ntopic t\naddress {words}"));
        assert!(error.contains(cause) && !error.contains("s3cret"), "{error}");
    }
}

#[test]
fn the_proxy_of_a_bridge() {
    use hikyaku_host::config::ProxyKind::{Http, Socks5};
    for (url, kind, address, login) in [
        ("http://proxy:3128/", Http, "proxy:3128", None),
        ("socks5://[::1]", Socks5, "[::1]:1080", None),
        ("socks5h://a%5Cb:c%20:/@#@proxy:9 # a comment", Socks5, "proxy:9", Some((r"a\b", "c :/@#"))),
    ] {
        let proxy = settings(&format!("{BRIDGE}bridge_proxy {url}")).bridges.remove(0).proxy.unwrap();
        let login = login.map(|(user, password)| (user.into(), Secret::new(password)));
        assert_eq!((proxy.kind, &*proxy.address.to_string(), proxy.login), (kind, address, login));
    }
    for bad in ["u:s3cret@proxy:1", "https://u:s3cret@proxy", "http://u:s3cret", "http://u:s3cret@proxy/path"]
    {
        let error = error(&format!("{BRIDGE}bridge_proxy {bad}"));
        assert!(
            error.contains(":4: `bridge_proxy`: expected http://") && !error.contains("s3cret"),
            "{error}"
        );
    }
}

#[test]
fn options_of_a_bridge_that_contradict_each_other() {
    assert_has(&error(&format!("{BRIDGE}username u\npassword p\nremote_password_file f")), "has both");
    assert_has(&error(&format!("{BRIDGE}remote_password_file f")), "no `remote_username`");
    let old = format!("{BRIDGE}bridge_compression true\nbridge_protocol_version mqttv311");
    assert_has(&notes(&old), "`bridge_compression` needs MQTT 5");
}

#[test]
fn harmless_options_are_ignored_and_named_once() {
    let names = "ciphers ciphers_tls1.3 dhparamfile bridge_ciphers bridge_ciphers_tls1.3 http_dir \
        trace_level websockets_log_level websockets_headers_size packet_buffer_size enable_control_api \
        trace_output ffdc_output auth_plugin_deny_special_chars store_clean_interval max_log_entries \
        autosave_interval autosave_on_changes";
    for name in names.split_whitespace() {
        let text = format!("{name} 1\n{name} 0");
        assert_eq!(settings(&text), Settings::default());
        assert_eq!(notes(&text).matches(&format!("`{name}`")).count(), 1, "{name}");
    }
    assert_eq!(settings("tls_keyform pem\nbridge_require_ocsp false"), Settings::default());
    assert_has(&notes("log_dest dlt"), "ignored");
}

#[test]
fn options_that_would_weaken_security_if_ignored_are_refused() {
    let names = "plugin auth_plugin global_plugin plugin_opt_x auth_opt_x psk_file psk_hint tls_engine \
        tls_keyform tls_engine_kpass_sha1 enable_proxy_protocol proxy_protocol_v2_require_tls bridge_psk \
        bridge_identity bridge_require_ocsp plugin_load";
    for name in names.split_whitespace() {
        assert_has(&error(&format!("listener 1\n{BRIDGE}{name} 1")), "not supported");
    }
}

#[test]
fn a_value_out_of_range_is_an_error_on_its_line() {
    let lines = "max_qos 3|max_packet_size 19|max_keepalive 65536|max_inflight_messages 65536|\
        persistence yes|log_facility 8|log_dest file|log_dest console|log_type verbose|\
        log_timestamp_format %Q|sys_interval 1.5|memory_limit 10M|max_queued_messages 08|\
        max_queued_bytes 99999999999999999999|max_connections --1|persistent_client_expiration 14|\
        mount_point a/#|tls_version tlsv1|accept_protocol_versions 4,6|listener 0|listener 65536|port 0|\
        share_group g|share_group a/b t|share_group g $share/g/t|share_max_attempts 0|\
        share_retry_delay 5|share_retry_delay 5 g|share_retry_delay 0 1|share_retry_delay 9 8|\
        share_strategy random g|share_max_attempts 3 a+|start_type manual|restart_timeout 9 8|\
        topic t sideways|keepalive_interval 65536|bridge_receive_maximum 0|bridge_tcp_keepalive 1 2|\
        notification_topic a/+|bridge_session_expiry_interval -1|bridge_bind_address eth0|acl_file|\
        plugin_use unknown|address second";
    for line in lines.split('|').map(String::from).chain([format!("auto_id_prefix {}", "x".repeat(51))]) {
        let name = line.split(' ').next().unwrap();
        assert_has(&error(&format!("{BRIDGE}{line}")), &format!("configuration:4: `{name}`"));
    }
}
