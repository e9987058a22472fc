//! The firmware's store, through a reset and a full queue.

use hikyaku_blackbox::{Link, Message, Program, Version, numbers};

use crate::Board;

#[test]
#[ignore = "needs QEMU, socat and the image that .ci/embedded builds"]
fn five_thousand_readings_outlive_a_reset_and_a_full_queue_holds_up_nobody_else() {
    let hub = Program(env!("CARGO_BIN_EXE_blackbox-hikyaku")).start("");
    let mut office = hub.client("office").connect();
    office.subscribe("site/sensor/#", 1);
    let link = Link::to(hub.port());
    link.cut();

    let (board, readings) = (Board::start(&link), numbers(0..5000));
    let mut sensor = board.client("sensor");
    readings.chunks(16).for_each(|chunk| sensor.publish_all("sensor/1", chunk));
    let board = board.reset(&link);

    // A QoS 0 message overtakes the one before it only if that has to wait.
    let (mut sensor, mut panel) = (board.client("sensor"), board.client("panel"));
    panel.subscribe("sensor/2", 0);
    panel.subscribe("marker", 0);
    let mut filler = Vec::new();
    loop {
        filler.push(format!("{:400}", filler.len()));
        let message =
            Message { id: filler.len() as u16, ..Message::new("sensor/2", filler.last().unwrap(), 1) };
        let marker = Message::new("marker", "", 0);
        sensor.write(&[message.encode(Version::V5), marker.encode(Version::V5)].concat()).unwrap();
        if panel.receive().topic == "marker" && board.qemu.output().contains("is full; its publishers wait") {
            break;
        }
        panel.receive();
    }
    drop((sensor, panel));
    filler.pop();

    let (mut switch, mut lamp) = (board.client("switch"), board.connect(&board.login("lamp").persistent()));
    lamp.subscribe("lamp", 2);
    for qos in 0..=2 {
        switch.publish("lamp", [b'x'; 1200], qos);
        assert_eq!(lamp.receive().qos, qos);
    }

    link.mend();
    assert_eq!(office.receive_texts(readings.len()), readings);
    assert_eq!(office.receive_texts(filler.len()), filler);
    switch.publish("sensor/1", "last", 1);
    assert_eq!(office.receive().text(), "last", "nothing came twice");
    println!("{}", board.qemu.output().lines().rfind(|line| line.ends_with(" of stack.")).unwrap());
}
