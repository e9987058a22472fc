//! Seven clients try to fill the heap in every way that MQTT offers, while an eighth looks on.

use std::io::{self, Write};
use std::net::Shutdown;
use std::thread;

use hikyaku_blackbox::eventually;
use hikyaku_core::config::Limits;

use crate::{Board, cut_link};

const FLOODERS: usize = 7;
const CONNECTIONS_EACH: usize = 4;
const STEPS_EACH: usize = 60;

/// The bytes of a flood's step with this number.
type Flood = fn(usize) -> Vec<u8>;

const FLOODS: [(&str, Flood); 13] = [
    ("QoS 0 to everybody", |n| [subscribe(&["t/#"], 0), publish(0x30, "t/0", n)].concat()),
    ("unacknowledged QoS 1", |n| [subscribe(&["t/#"], 1), publish(0x32, "t/1", n)].concat()),
    ("unreleased QoS 2", |n| [subscribe(&["t/#"], 2), publish(0x34, "t/2", n)].concat()),
    ("retained messages", |n| [publish(0x33, &format!("r/{n}"), n), subscribe(&["r/#"], 1)].concat()),
    ("deep filters", |n| subscribe(&[&format!("{n}/{}#", "+/a/".repeat(n % 8))], 1)),
    ("long filters", |n| subscribe(&[&format!("{n}/{}", filler(n))], 1)),
    ("many filters in a packet", |n| subscribe(&[["+", "#", "#/", "$share/g/+"][n % 4]; 150], 1)),
    ("groups", |n| [subscribe(&[&format!("$share/{n}/g/#")], 1), publish(0x32, "g/1", n)].concat()),
    ("a backlog for the bridge", |n| publish(0x32, "sensor/1", n)),
    ("topic aliases", |n| packet(0x30, &[&string(&filler(n)), &[3, 0x23, 0, n as u8 % 10 + 1]])),
    ("pings", |_| b"\xC0\0".repeat(200)),
    ("text that grows in the log", |n| {
        [subscribe(&[&"\u{1}#".repeat(300)], 1), publish(0x32, &format!("$SYS/{}", "\u{1}".repeat(600)), n)]
            .concat()
    }),
    ("half-sent packets", |n| if n % STEPS_EACH == 0 { b"\x30\xFC\x0F".into() } else { vec![b'x'; 34] }),
];

/// Text of one of many lengths, to leave gaps in the heap.
fn filler(number: usize) -> String {
    "x".repeat([1, 40, 1400, 7, 300, 900, 120][number % 7])
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat()
}

fn packet(first: u8, parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    let (low, high) = (body.len() as u8 & 0x7F, (body.len() >> 7) as u8);
    [if high == 0 { vec![first, low] } else { vec![first, low | 0x80, high] }, body].concat()
}

/// MQTT 5, with a delayed will and room for topic aliases. Every other session lasts for ever.
fn connect(number: usize) -> Vec<u8> {
    let expiry = [if number.is_multiple_of(2) { 0xFF } else { 0 }; 4];
    let properties = [&[8, 0x22, 0, 10, 0x11][..], &expiry].concat();
    let will =
        [&b"\x05\x18\0\0\x10\0"[..], &string("t/will"), &string(&"x".repeat(number % 3 * 150))].concat();
    packet(
        0x10,
        &[b"\0\x04MQTT\x05\x0C\0\0", &properties, &string(&format!("flooder{}", number % 20)), &will],
    )
}

fn subscribe(filters: &[&str], qos: u8) -> Vec<u8> {
    let list: Vec<_> = filters.iter().flat_map(|filter| [string(filter), vec![qos]].concat()).collect();
    packet(0x82, &[&[0, 1, 0], &list])
}

fn publish(first: u8, topic: &str, number: usize) -> Vec<u8> {
    let id = (number as u16 + 1).to_be_bytes();
    packet(first, &[&string(topic), if first & 6 == 0 { &[] } else { &id }, &[0], filler(number).as_bytes()])
}

/// Sends bytes on a new connection, and reads until the board closes it. Returns their number.
fn send_all(board: &Board, bytes: &[u8]) -> usize {
    // A connection that found no socket free hears nothing, and is made again.
    eventually("the board to answer", || {
        assert!(!board.qemu.output().contains("panicked"));
        let (mut stream, mut answer) = (board.login("").dial(), Vec::new());
        // The board may hang up at any point.
        _ = stream.write_all(bytes).and_then(|()| stream.shutdown(Shutdown::Write));
        _ = io::copy(&mut stream, &mut answer);
        !answer.is_empty()
    });
    bytes.len()
}

/// Each connection sends all its steps and acknowledges nothing. Returns the number of bytes in them.
fn flood(board: &Board, step: &(impl Fn(usize) -> Vec<u8> + Sync)) -> usize {
    let connection = |number: usize| {
        let steps = (number * STEPS_EACH..).take(STEPS_EACH).flat_map(step);
        send_all(board, &Vec::from_iter(connect(number).into_iter().chain(steps)))
    };
    thread::scope(|scope| {
        let flooder = |first| {
            scope.spawn(move || {
                (first..).step_by(FLOODERS).take(CONNECTIONS_EACH).map(connection).sum::<usize>()
            })
        };
        (0..FLOODERS).map(flooder).collect::<Vec<_>>().into_iter().map(|thread| thread.join().unwrap()).sum()
    })
}

/// Floods a new board, checks that it still serves, and prints the peaks that it has reported.
fn survives(name: &str, attack: impl FnOnce(&Board) -> usize) {
    let link = cut_link();
    let board = Board::start(&link);
    let mut bystander = board.client("bystander");
    bystander.subscribe("quiet", 1);
    let bytes = attack(&board);
    bystander.publish("quiet", "still here", 1);
    assert_eq!(bystander.receive().text(), "still here");

    let before = board.qemu.output().matches(" of stack.").count();
    eventually("a report of the peaks", || board.qemu.output().matches(" of stack.").count() > before);
    let output = board.qemu.output();
    let peaks = output.lines().rfind(|it| it.ends_with(" of stack.")).unwrap();
    println!("{name}, {} KiB: {peaks}", bytes >> 10);
    let largest: usize = peaks.split(' ').nth(2).unwrap().parse().unwrap();
    assert!(largest <= Limits::small().largest_allocation(), "{name}: {peaks}");
}

#[test]
#[ignore = "needs QEMU, socat and the image that .ci/embedded builds"]
fn it_survives_each_flood() {
    for (name, step) in FLOODS {
        survives(name, |board| flood(board, &step));
    }
}

#[test]
#[ignore = "needs QEMU, socat and the image that .ci/embedded builds"]
fn it_survives_all_floods_together() {
    survives("one after another", |board| FLOODS.iter().map(|(_, step)| flood(board, step)).sum());
    // Half-sent packets would swallow the others.
    let mixed = |number: usize| FLOODS[number % (FLOODS.len() - 1)].1(number);
    survives("mixed", |board| (0..3).map(|_| flood(board, &mixed)).sum());
}

/// Retained messages are left between queued ones, whose gaps are then too small for the next round's.
#[test]
#[ignore = "needs QEMU, socat and the image that .ci/embedded builds"]
fn it_survives_a_client_that_fragments_the_heap() {
    let round = |board: &Board, (size, pin): (usize, usize)| {
        let pair = |number: u8| {
            let message = |first, topic: &str, id, len| {
                packet(first, &[&string(topic), &[id, number, 0], &vec![0; len]])
            };
            [message(0x32, "large", 1, size), message(0x33, &format!("{size}/{number}"), 2, pin)].concat()
        };
        // What is never acknowledged stays until its group ends.
        let start = [connect(1), subscribe(&["$share/g/large"], 1)].concat();
        send_all(board, &Vec::from_iter(start.into_iter().chain((0..40).flat_map(pair))))
    };
    let rounds = [(1000, 150), (1400, 300), (1800, 0), (2000, 0)];
    survives("fragments", |board| rounds.into_iter().map(|sizes| round(board, sizes)).sum());
}
