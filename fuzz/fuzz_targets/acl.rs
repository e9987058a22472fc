//! ACL files, and the questions that are put to them.

#![no_main]

use hikyaku_core::acl::{Access, Acl};
use hikyaku_core::topic;

libfuzzer_sys::fuzz_target!(|input: &str| {
    let mut parts = input.splitn(4, '\n');
    let [client_id, user, topic, text] = [(); 4].map(|()| parts.next().unwrap_or_default());
    let parsed = Acl::parse(text);
    assert_eq!(parsed, Acl::parse(&text.replace('\n', " \t\r\n")), "line endings make a difference");
    let acl = match parsed {
        Ok(acl) => acl,
        Err(error) => return assert!((1..=text.lines().count()).contains(&error.line)),
    };
    if !topic::is_valid_name(topic.as_bytes()) {
        return;
    }
    let user = Some(user.as_bytes()).filter(|name| !name.is_empty());
    let allows = |acl: &Acl| {
        [Access::Read, Access::Write]
            .map(|access| acl.allows(client_id.as_bytes(), user, access, topic.as_bytes()))
    };
    let before = allows(&acl);

    let with_denial = Acl::parse(&format!("{text}\npattern deny +/#\ntopic deny +/#")).unwrap();
    assert!(allows(&with_denial).iter().zip(before).all(|(now, before)| before || !now), "a denial grants");
    if user.is_none_or(|name| name != b"somebody else") {
        let with_stranger = Acl::parse(&format!("{text}\nuser somebody else\ntopic #")).unwrap();
        assert_eq!(allows(&with_stranger), before, "another user's rights make a difference");
    }
});
