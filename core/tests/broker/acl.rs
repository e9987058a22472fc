//! The language of an ACL file.

use hikyaku_core::acl::Access::{Read, Write};

use crate::harness::*;

/// What a client may do with a topic, as in `rw`.
fn rights(acl: &str, client_id: &str, user: Option<&str>, topic: &str) -> String {
    let acl = Acl::parse(acl).unwrap();
    let allows = |access| acl.allows(client_id.as_bytes(), user.map(str::as_bytes), access, topic.as_bytes());
    [(Read, 'r'), (Write, 'w')]
        .into_iter()
        .filter(|&(access, _)| allows(access))
        .map(|(_, letter)| letter)
        .collect()
}

#[test]
fn each_access_word_grants_what_it_says() {
    let acl = "topic read r\ntopic write w\ntopic readwrite rw\ntopic plain\ntopic read my room/#";
    let found = ["r", "w", "rw", "plain", "my room/1", "other"].map(|topic| rights(acl, "c", None, topic));
    assert_eq!(found, ["r", "w", "rw", "rw", "r", ""]);
}

#[test]
fn topic_lines_belong_to_the_user_above_them() {
    let acl = "topic open\nuser ann\ntopic a\nuser bob smith\ntopic b\nuser ann\ntopic read b";
    let found = |user| ["open", "a", "b"].map(|topic| rights(acl, "c", user, topic));
    assert_eq!(found(None), ["rw", "", ""]);
    assert_eq!(found(Some("ann")), ["", "rw", "r"]);
    assert_eq!(found(Some("bob smith")), ["", "", "rw"]);
    assert_eq!(found(Some("eve")), ["", "", ""]);
}

#[test]
fn a_denial_beats_a_grant_but_topic_lines_come_before_patterns() {
    let acl = "user ann\ntopic a/#\ntopic deny a/secret\ntopic deny p/1\npattern deny a/x\npattern p/#\npattern deny p/2";
    let found = ["a/secret", "a/x", "p/1", "p/2", "p/3"].map(|topic| rights(acl, "c", Some("ann"), topic));
    assert_eq!(found, ["", "rw", "", "", "rw"]);
}

#[test]
fn patterns_stand_for_the_client_and_the_user() {
    let acl = "user bob\npattern write dev-%c/#\npattern read home/%u/+";
    assert_eq!(["dev-7", "dev-7/t", "dev-77/t"].map(|topic| rights(acl, "7", None, topic)), ["w", "w", ""]);
    let found =
        ["home/ann/x", "home/ann/x/y", "home/bob/x"].map(|topic| rights(acl, "7", Some("ann"), topic));
    assert_eq!(found, ["r", "", ""]);
    assert_eq!(["home//x", "home/%u/x"].map(|topic| rights(acl, "7", None, topic)), ["", ""]);
}

#[test]
fn a_name_cannot_reach_into_another_clients_topics() {
    for name in ["#", "+", "ann/private"] {
        assert_eq!(rights("pattern home/%c/#", name, None, "home/ann/private/x"), "");
        assert_eq!(rights("pattern home/%u/#", "c", Some(name), "home/ann/private/x"), "");
    }
    assert_eq!(rights("pattern #\npattern deny %c/cmd", "a/b", None, "a/b/cmd"), "");
}

#[test]
fn a_leading_wildcard_grants_no_dollar_topic() {
    assert_eq!(rights("topic #\npattern +/#\npattern %c/#", "$SYS", None, "$SYS/broker/uptime"), "");
    assert_eq!(rights("topic read $SYS/#", "c", None, "$SYS/broker/uptime"), "r");
}

#[test]
fn spacing_case_and_line_ends_change_nothing() {
    let clean = Acl::parse("user ann\ntopic read a/#\npattern write %c");
    assert_eq!(
        Acl::parse("# remark\r\n\r\n  USER\tann \r\n\ttopic  Read\ta/#\r\n # too\r\npattern write %c  \r\n"),
        clean
    );
}

#[test]
fn a_bad_line_is_named_by_its_number() {
    for line in ["topics a", "user", "topic", "topic reed a", "topic read a/#/b", "pattern %c#"] {
        assert_eq!(Acl::parse(&format!("# remark\n\n{line}")).unwrap_err().line, 3, "{line}");
    }
}
