//! `cat`.

use std::fs::File;
use std::io::Write;

use super::*;
use crate::support::store::{flip_middle_byte, objects};
use crate::support::{MemoryLimit, Request, Scene, random};

#[test]
fn a_small_file_costs_about_a_frame_and_is_found_through_links() {
    let scene = Scene::empty();
    scene.write("m/a.bin", random(1, 6 * MIB));
    scene.write("m/conf/model.json", "{\"layers\": 30}");
    scene.write("m/conf/empty", "");
    scene.write("m/z.bin", random(2, 6 * MIB));
    scene.link("m/current", "conf");
    scene.run("push --ref m m").ok();
    for path in ["conf/model.json", "./current/model.json", "/conf/model.json"] {
        scene.proxy.reset();
        assert_eq!(scene.run(&format!("cat m {path}")).ok().stdout, "{\"layers\": 30}");
        assert!(scene.proxy.bytes_down(Request::is_pack_read) < 270 << 10);
    }
    assert_eq!(scene.run("cat m conf/empty").ok().stdout, "");
    for (words, code, text) in [
        ("absent", 1, "has no file absent"),
        ("../m/a.bin", 1, "has no file"),
        ("current", 2, "is a folder"),
    ] {
        assert_eq!(scene.run(&format!("cat m {words}")).exits(code).says(text).stdout, "");
    }
    scene.run("cat --json m a.bin").fails("invalid_input");
}

#[test]
fn a_large_file_is_streamed_in_order_and_stops_before_a_wrong_byte() {
    let sandbox = Sandbox::new();
    let start = random(1, 4 * MIB).repeat(25);
    sandbox.write("m/model", &start);
    sandbox.run("push m").ok();
    let intact = objects(&sandbox, "packs");
    let content = [start, vec![0; MIB], random(2, 2 * MIB)].concat();
    sandbox.write("m/model", &content);
    sandbox.run("push --ref m m").ok();
    let cat = |redirection| redirected(&sandbox, "cat m model", redirection).run();
    cat("> out").ok();
    assert!(sandbox.read("out") == content);
    cat("| head -c 10 > out").ok().never_says("error");
    cat("> /dev/full").exits(1).says("no space");

    let packs = objects(&sandbox, "packs");
    packs.iter().filter(|pack| !intact.contains(pack)).for_each(|pack| flip_middle_byte(pack));
    cat("> out").exits(1);
    let written = sandbox.read("out");
    assert!(!written.is_empty() && written.len() < content.len() && content.starts_with(&written));
}

#[test]
#[ignore = "needs root"]
fn a_file_many_times_the_memory_limit_is_streamed() {
    let sandbox = Sandbox::new();
    let mut model = File::create(sandbox.mkdir("m", 0o755).join("model")).unwrap();
    let content = random(1, 7 * MIB);
    (0..50).for_each(|_| model.write_all(&content).unwrap());
    sandbox.run("push --ref m m").ok();
    let limit = MemoryLimit::new(64 * MIB as u64);
    let compared = ["bash", "-o", "pipefail", "-c", "\"$@\" | cmp - m/model", "bash"];
    sandbox.command("cat m model").under(&[&compared[..], &limit.wrapper()].concat()).run().ok();
}
