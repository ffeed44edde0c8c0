//! Bad networks and servers in trouble.

use std::collections::BTreeSet;
use std::thread::sleep;
use std::time::Duration;

use rustix::process::Signal;

use super::{MODEL_BYTES, PREPARE, PUSH, Scene};
use crate::support::{ALWAYS, Fault, Request, random, wait_until};

const BREAK_AT: u64 = 100_000;

fn is_payload_read(request: &Request) -> bool {
    request.is_pack_read() && request.range().is_some_and(|it| it.end - it.start > 2 * BREAK_AT)
}

fn only_the_missing_part_is_fetched_again(fault: Fault) {
    let scene = Scene::pushed();
    scene.proxy.inject(1, is_payload_read, fault);
    scene.prepares();
    let requests = scene.proxy.requests();
    let broken = requests.iter().find(|request| request.faulted).unwrap().range().unwrap();
    let mut ranges = requests.iter().filter(|request| !request.faulted).filter_map(Request::range);
    let resumed = ranges.find(|range| range.end == broken.end).unwrap();
    assert!((BREAK_AT..BREAK_AT + 100).contains(&(resumed.start - broken.start)), "{resumed:?}");
    assert!(scene.proxy.bytes_down(Request::is_pack_read) < MODEL_BYTES + BREAK_AT / 2);
}

#[test]
fn a_body_that_is_cut_is_resumed() {
    only_the_missing_part_is_fetched_again(Fault::Cut(BREAK_AT));
}

#[test]
fn a_body_that_stalls_is_resumed() {
    only_the_missing_part_is_fetched_again(Fault::Stall(BREAK_AT));
}

#[test]
fn a_body_that_drips_is_resumed() {
    only_the_missing_part_is_fetched_again(Fault::Drip(BREAK_AT));
}

#[test]
fn a_request_that_is_never_answered_is_made_again() {
    let scene = Scene::pushed();
    scene.proxy.inject(1, |_| true, Fault::NeverAnswer);
    scene.prepares();
    let requests = scene.proxy.requests();
    assert!(requests[1..].iter().any(|request| request.target == requests[0].target));
}

#[test]
fn an_upload_that_stops_being_read_is_sent_again_under_a_new_key() {
    let scene = Scene::new();
    scene.proxy.inject(1, Request::is_pack_write, Fault::StopReading);
    scene.sandbox.run(PUSH).ok();
    let uploads: Vec<_> =
        scene.proxy.requests().into_iter().filter(Request::is_pack_write).collect();
    let keys: BTreeSet<_> = uploads.iter().map(|upload| &upload.target).collect();
    assert!(uploads.len() > 1 && keys.len() == uploads.len(), "{keys:?}");
    scene.prepares();
}

#[test]
fn a_slow_but_healthy_link_is_left_alone_both_ways() {
    let scene = Scene::new();
    // All of it fits in the kernel's buffers, and takes longer than a stall does to be noticed.
    scene.sandbox.write("src/model.bin", random(1, 700_000));
    scene.proxy.throttle(100_000);
    let pushed = scene.sandbox.command(PUSH).arg("-v").run().ok();
    let prepared = scene.delivered(scene.sandbox.command(PREPARE).arg("-v").run());
    pushed.never_says("retrying");
    prepared.never_says("retrying");
    assert!(scene.proxy.bytes_up(Request::is_pack_write) < 750_000);
    assert!(scene.proxy.bytes_down(Request::is_pack_read) < 750_000);
}

#[test]
fn a_frozen_process_does_not_blame_the_network() {
    let scene = Scene::pushed();
    let gate = scene.proxy.hold(is_payload_read);
    let mut child = scene.sandbox.command(PREPARE).arg("-v").spawn();
    gate.wait();
    child.signal(Signal::STOP);
    sleep(Duration::from_secs(6));
    child.signal(Signal::CONT);
    sleep(Duration::from_millis(300));
    gate.release();
    scene.delivered(child.wait()).never_says("stalled");
}

#[test]
fn bursts_of_slow_down_are_waited_out() {
    let scene = Scene::new();
    let slow_down = Fault::Refuse(503, "SlowDown");
    scene.proxy.inject(4, |_| true, slow_down.clone());
    scene.proxy.inject(4, Request::is_pack_write, slow_down.clone());
    scene.proxy.inject(4, Request::is_pack_read, slow_down);
    scene.sandbox.run(PUSH).ok();
    scene.prepares();
    assert_eq!(scene.proxy.count(|request| request.faulted), 12);
}

#[test]
fn a_restart_is_waited_out_and_mentioned() {
    let scene = Scene::pushed();
    scene.proxy.inject(1, is_payload_read, Fault::Stall(BREAK_AT));
    let mut child = scene.sandbox.spawn(PREPARE);
    wait_until("the download is under way", || scene.proxy.count(|it| it.faulted) > 0);
    scene.proxy.go_down();
    child.wait_for_line("connection refused; retrying");
    scene.proxy.come_up();
    scene.delivered(child.wait());
}

#[test]
fn the_timeout_ends_the_retries_which_back_off() {
    let scene = Scene::pushed();
    scene.proxy.inject(ALWAYS, Request::is_pack_read, Fault::Refuse(503, "SlowDown"));
    scene.sandbox.command(PREPARE).arg("--timeout=3s").run().exits(1).says("--timeout");
    assert!(!scene.sandbox.exists("out"));
    assert!(scene.proxy.count(Request::is_pack_read) < 20);
}

#[test]
fn the_timeout_ends_the_wait_for_a_silent_server() {
    let scene = Scene::pushed();
    scene.proxy.inject(ALWAYS, |_| true, Fault::NeverAnswer);
    scene.sandbox.command(PREPARE).arg("--timeout=1s").run().exits(1).says("--timeout");
}
