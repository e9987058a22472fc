//! What an operator's commands on a million dead letters cost the broker and its clients. It needs Linux and 1 GB of
//! disk.
//!
//! Run it with `cargo bench -p hikyaku-blackbox --bench administration`. `HIKYAKU` names another binary to measure,
//! and `COUNT` another number of messages.

#[allow(dead_code, reason = "this benchmark needs only some of it")]
mod measure;

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;
use std::{fs, thread};

use hikyaku_blackbox::{Broker, Signal};
use rumqttc::{Publish, QoS};

use self::measure::{field, peak_megabytes, program, publish};

fn main() {
    let count = std::env::var("COUNT").map_or(1_000_000, |count| count.parse().unwrap());
    let mut hub = program().start("share_group g jobs/#\nlog_type information\nlog_type error");
    let mut worker = hub.client("worker").connect();
    worker.subscribe("$share/g/jobs/#", 1);
    thread::scope(|scope| {
        scope
            .spawn(|| publish(&hub, count, 1_000, |_| Publish::new("jobs/a", QoS::AtLeastOnce, [b'.'; 100])));
        for _ in 0..count {
            let job = worker.receive_unacknowledged();
            worker.refuse(&job);
        }
    });
    worker.disconnect();
    // After a restart, the resident memory is not what the publishing has left behind.
    hub.stop(Signal::TERM);
    hub.start();

    println!("{count} dead letters of 100 bytes");
    assert_eq!(measure(&mut hub, "dead list").0, count + 1);
    assert_eq!(measure(&mut hub, "dead list --json").0, count);
    println!("    {}", measure(&mut hub, "store backup copy").1);
    println!("    {}", measure(&mut hub, "dead replay").1);
    assert_eq!(measure(&mut hub, "store export $share/g/jobs/#").0, count);
    println!("    {}", measure(&mut hub, "store purge $share/g/jobs/#").1);

    let spare = program().start(&format!("persistence_location {}", hub.path("copy").display()));
    assert_eq!(spare.ask("dead purge").replace(',', ""), format!("Deleted {count} dead letters.\n"));
}

/// Runs a command beside a client that keeps pinging. Gives the number of lines it printed, and the last.
fn measure(hub: &mut Broker, words: &str) -> (usize, String) {
    // This resets the peak of resident memory.
    fs::write(format!("/proc/{}/clear_refs", hub.process().id()), "5").unwrap();
    let before = field(hub, "status", "VmRSS:") * 1_024 / 1_000_000;
    let (mut bystander, is_done, began) =
        (hub.client("bystander").connect(), AtomicBool::new(false), Instant::now());
    let (printed, longest) = thread::scope(|scope| {
        let pinging = scope.spawn(|| bystander.longest_ping_until(&is_done));
        let mut command =
            hub.subcommand(words).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(command.stdout.take().unwrap()).lines();
        let printed = lines.fold((0, String::new()), |(count, _), line| (count + 1, line.unwrap()));
        let output = command.wait_with_output().unwrap();
        is_done.store(true, Ordering::Relaxed);
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        (printed, pinging.join().unwrap())
    });
    let (took, peak) = (began.elapsed(), peak_megabytes(hub));
    println!(
        "  {words}: {took:.1?}, {before} MB resident before and {peak} at most, longest ping {longest:.1?}"
    );
    printed
}
