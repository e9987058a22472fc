//! Things that happen to a broker.

use std::time::Duration;

use hikyaku_core::admin::{Command, DEAD_LETTERS};
use hikyaku_core::codec::{Ack, Packet};
use hikyaku_core::store::Health;
use hikyaku_core::{Input, Peer, Verdict};

use crate::{Dice, Driver, packets, setup};

/// Anything that clients, remote brokers, the clock, the store and the operator can do, short of a restart.
pub fn any(dice: &mut Dice<'_>, driver: &mut Driver) {
    match dice.below(16) {
        0..=8 if !driver.wires.is_empty() => {
            let index = dice.below(driver.wires.len());
            peer(dice, driver, index);
        }
        0..=10 => connect(dice, driver),
        11 | 12 => wait(dice, driver),
        13 => store(dice, driver),
        14 => {
            if let Some(ticket) = driver.logins.pop_front() {
                let verdict = dice.rarely(4, &[Verdict::Rejected, Verdict::Busy]);
                driver.handle(Input::Authenticated(ticket, verdict.unwrap_or(Verdict::Accepted)));
            } else {
                driver.handle(Input::Announce { topic: "$SYS/broker/log/N", payload: b"a line" });
            }
        }
        _ if dice.one_in(2) => command(dice, driver),
        _ => {
            setup::change(dice, &mut driver.config);
            driver.handle(Input::Reconfigure(driver.config.clone().into()));
        }
    }
}

/// Time passes.
pub fn wait(dice: &mut Dice<'_>, driver: &mut Driver) {
    match dice.rarely(2, &[1, 600, 2500, 6000, 100_000, 400_000]) {
        Some(millis) => driver.wait(Duration::from_millis(millis)),
        None => driver.sleep(),
    }
}

fn store(dice: &mut Dice<'_>, driver: &mut Driver) {
    match dice.below(4) {
        0 => driver.is_store_late ^= true,
        1 | 2 => driver.run_store(dice.pick(&[1, 2, usize::MAX])),
        _ => {
            let health = Health { room: dice.pick(&[1 << 20, 2000, 200, 0]), writable: !dice.one_in(2) };
            driver.handle(Input::StoreHealth(health));
        }
    }
}

fn command(dice: &mut Dice<'_>, driver: &mut Driver) {
    let name = dice
        .pick(&[DEAD_LETTERS, "$share/g/a/#", "a", "b", "hub", "queue:1", "queue:2", "queue:3"])
        .to_owned();
    // A cursor may be from another command, or from before a restart.
    let (source, from) =
        (dice.rarely(2, &["g", "h", "hub"]).map(Into::into), driver.cursor.unwrap_or_default());
    let command = match dice.below(10) {
        0 => Command::Read { queue: name, from },
        1 => Command::Purge { queue: name },
        2 | 3 => Command::ReplayDeadLetters { source, from },
        4 => Command::PurgeDeadLetters { source, from },
        5 => Command::ShowClient(name),
        6 => Command::DisconnectClient(name),
        7 => Command::DeleteClient(name),
        8 => Command::RetryBridge(name),
        _ => Command::ResyncBridge(name),
    };
    driver.handle(Input::Command(0, command));
}

fn connect(dice: &mut Dice<'_>, driver: &mut Driver) {
    let peer =
        Peer { listener: setup::listener_id(dice), address: "client", identity: dice.rarely(8, &["u"]) };
    let Some(wire) = driver.accept(peer, dice.pick(packets::VERSIONS)) else { return };
    wire.is_prompt = dice.one_in(2);
    wire.unread = packets::connect(dice, wire.version);
    if dice.one_in(32) {
        wire.is_version_sure = false;
        dice.garble(&mut wire.unread);
    }
    if !dice.one_in(3) {
        wire.unread.extend(packets::subscribe(dice, wire.version));
    }
    send(dice, driver, driver.wires.len() - 1);
}

/// A client or a remote broker does something, for good or ill.
pub fn peer(dice: &mut Dice<'_>, driver: &mut Driver, index: usize) {
    let wire = &mut driver.wires[index];
    let version = wire.version;
    if wire.is_dialling && !dice.one_in(8) {
        driver.read(index, 0);
        return answer_dial(dice, driver, index);
    }
    let mut bytes = match dice.below(20) {
        0..=5 => packets::publishes(dice, version),
        6 | 7 if wire.is_remote_broker => packets::connack(dice, version),
        6 | 7 => packets::subscribe(dice, version),
        8 => packets::unsubscribe(dice, version),
        9..=11 => {
            wire.answer(dice.pick(&[1, 2, usize::MAX]));
            Vec::new()
        }
        12 => match wire.owed.remove(dice.below(wire.owed.len())) {
            Some(Packet::Ack(ack)) if dice.one_in(2) => {
                packets::encode(Packet::Ack(Ack { reason: packets::refusal(dice), ..ack }), version)
            }
            out_of_turn => out_of_turn.map(|packet| packets::encode(packet, version)).unwrap_or_default(),
        },
        13 => packets::stray_answer(dice, version),
        14 => packets::disconnect(dice, version),
        15 => dice.bytes().into(),
        16 => return wire.room = dice.pick(&[usize::MAX, 0, 3, 100]),
        17 => return wire.is_prompt ^= true,
        _ => return driver.cut(index, dice.rarely(2, &["connection reset"])),
    };
    if dice.one_in(32) {
        dice.garble(&mut bytes);
    }
    wire.unread.extend(bytes);
    send(dice, driver, index);
}

/// Most often, sends CONNACK as soon as CONNECT has come.
fn answer_dial(dice: &mut Dice<'_>, driver: &mut Driver, index: usize) {
    let id = driver.wires[index].id;
    driver.settle();
    if let Some(index) = driver.wires.iter().position(|wire| wire.id == id).filter(|_| !dice.one_in(8)) {
        let wire = &mut driver.wires[index];
        wire.is_prompt = dice.one_in(2);
        wire.unread.extend(packets::connack(dice, wire.version));
        send(dice, driver, index);
    }
}

/// Lets the broker read a wire's bytes, or only the first few.
fn send(dice: &mut Dice<'_>, driver: &mut Driver, index: usize) {
    let count = if dice.one_in(8) { dice.byte().into() } else { usize::MAX };
    driver.read(index, count);
}
