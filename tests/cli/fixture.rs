//! Stores written by earlier releases, and stores that are damaged or hostile.
//!
//! A fixture store is never written again. A new format version gets a new one beside it.

use std::fs;
use std::path::Path;

use sha2::{Digest, Sha256};

use crate::support::{Outcome, Sandbox, files_under, profile, random, weights};

const FIRST: &str = "sha256:1a7a86e76dbbd52de6ea29e6586ce3dd0d8c27fa9faef844ef672eeab2b51ca6";
const SECOND: &str = "sha256:9f95b48a1e67418a7cc22ef50a3b29a5566c0bceb59c71a863164ae62109aa92";
const THIRD: &str = "sha256:807c3454ddb00902089923c554bb2537c23d152cdb3afdac34bac0fe0906b446";

/// The trees in `store-v1`. They use every codec, zeros, and files of several spans. The third's
/// main pack has been repacked, so it holds only the middle of its stream.
fn write_trees(sandbox: &Sandbox) {
    let bf16 = weights(1, 40_000);
    let f32: Vec<u8> =
        weights(2, 8_000).chunks(2).flat_map(|word| [0, 0, word[0], word[1]]).collect();
    let text: String = (0..400).map(|n| format!("layer {n} is a matrix product\n")).collect();
    let apart = |content: &[u8]| [&[7], content, &vec![0; 300_000]].concat();
    for (tree, header) in [("first", random(3, 101)), ("second", random(4, 3_000))] {
        sandbox.write(
            format!("{tree}/model.bin"),
            [&header[..], &bf16, &vec![0; 4 << 20], b"end"].concat(),
        );
        sandbox.write(format!("{tree}/parts/f32"), apart(&f32));
        sandbox.write(format!("{tree}/parts/graph.txt"), apart(text.as_bytes()));
        sandbox.write(format!("{tree}/parts/키"), random(5, 2_000));
        sandbox.write(format!("{tree}/done"), "");
        sandbox.mkdir(format!("{tree}/empty"), 0o750);
        sandbox.link(&format!("{tree}/link"), "parts/키");
        let files =
            ["model.bin", "parts/f32", "parts/graph.txt", "parts/키"].map(|path| (path, 0o644));
        for (path, mode) in files.into_iter().chain([("done", 0o600), ("parts", 0o755)]) {
            sandbox.chmod(format!("{tree}/{path}"), mode);
        }
    }
    sandbox.write("third/odd", [&[7], &weights(6, 30_000)[..]].concat());
    sandbox.write("third/five-spans", [&vec![0; 17 << 20][..], b"end"].concat());
    ["third/odd", "third/five-spans"].into_iter().for_each(|path| sandbox.chmod(path, 0o644));
    let mut extended = profile();
    extended["extra"] = serde_json::json!({"driver": "2026.4.1"});
    sandbox.write("extra.json", extended.to_string());
    sandbox.write("request.json", profile().to_string());
}

fn long_name() -> String {
    format!("model/{}", "긴".repeat(20))
}

fn with_fixture() -> Sandbox {
    let sandbox = Sandbox::new();
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/store-v1");
    for file in files_under(&fixture) {
        let content = fs::read(&file).unwrap();
        sandbox.write(Path::new("store").join(file.strip_prefix(&fixture).unwrap()), content);
    }
    write_trees(&sandbox);
    sandbox
}

#[test]
fn a_version_1_store_opens_whole() {
    let sandbox = with_fixture();
    let listed = sandbox.run("ls --json").ok().json();
    let refs: Vec<_> = listed["refs"].as_array().unwrap().iter().collect();
    let refs: Vec<_> =
        refs.iter().map(|row| ["name", "manifest"].map(|key| row[key].as_str().unwrap())).collect();
    assert_eq!(
        refs,
        [
            ["model/current", SECOND],
            ["model/second", SECOND],
            [&long_name(), FIRST],
            ["repacked", THIRD]
        ]
    );
    assert_eq!(
        sandbox.run("inspect --json model/current").ok().json()["history"][1]["manifest"],
        FIRST
    );

    sandbox.run("gc --grace 0s").ok();
    sandbox.run(&format!("pull {} old", long_name())).ok();
    sandbox.assert_same("first", "old");
    sandbox.run("prepare --request request.json --dir new model/*").ok();
    sandbox.assert_same("second", "new");
    sandbox.run("prepare --request extra.json --dir odd *").ok();
    sandbox.assert_same("third", "odd");
}

#[test]
fn the_same_trees_still_get_the_same_digests_and_chunks() {
    let sandbox = with_fixture();
    assert_eq!(sandbox.run("push first").digest(), FIRST);
    assert_eq!(sandbox.run("push --profile request.json second").digest(), SECOND);
    sandbox.write("second/another", "");
    assert_eq!(sandbox.run("push --json second").ok().stat("written_bytes"), 0);
}

#[test]
fn any_one_damaged_object_gives_the_right_tree_or_a_clean_error() {
    let sandbox = with_fixture();
    let (mut delivered, mut refused) = (0, 0);
    for object in files_under(&sandbox.path("store")) {
        let whole = fs::read(&object).unwrap();
        let is_parsed = !object.to_str().unwrap().contains("/refs/");
        let flips =
            [0, 9, 15, 19, 40, whole.len() / 4, whole.len() / 2, whole.len() - 1].map(|at| {
                let mut altered = whole.clone();
                altered[at.min(whole.len() - 1)] ^= 0x70;
                Some(altered)
            });
        let cuts = [0, whole.len() / 2, whole.len() - 1].map(|len| Some(whole[..len].to_vec()));
        let damages = [None].into_iter().chain(cuts).chain(flips);
        for damaged in damages.take(if is_parsed { usize::MAX } else { 2 }) {
            match damaged {
                Some(content) => fs::write(&object, content).unwrap(),
                None => fs::remove_file(&object).unwrap(),
            }
            // With too little memory for any length that a flipped byte could claim.
            let outcome = sandbox
                .command("prepare --request request.json --workers 2 --no-sync --dir out/ready model/second")
                .under(&["sh", "-c", "ulimit -d 250000 && exec \"$@\"", "sh"])
                .run();
            if outcome.code == 0 {
                sandbox.assert_same("second", "out/ready");
                delivered += 1;
            } else {
                let kind = outcome.json()["error_kind"].clone();
                assert!(
                    kind == "corrupt" || kind == "not_found",
                    "{}: {outcome}",
                    object.display()
                );
                assert!(outcome.exits(1).json()["error"].as_str().unwrap().contains("; "));
                assert!(!sandbox.exists("out") || sandbox.names_in("out").is_empty());
                refused += 1;
            }
            let _ = fs::remove_dir_all(sandbox.path("out"));
            fs::write(&object, &whole).unwrap();
        }
    }
    assert!(delivered > 20 && refused > 20, "{delivered} delivered, {refused} refused");
}

/// Pulls a record that is well formed but for its entries, of which none has any bytes.
fn pull_forged(sandbox: &Sandbox, entries: &str, files: usize) -> Outcome {
    let section = |magic: &[u8], content: &[u8]| {
        let len = (content.len() as u32).to_le_bytes();
        let body = [magic, &1u32.to_le_bytes(), &len, &len, content].concat();
        [&body, &blake3::hash(&body).as_bytes()[..16]].concat()
    };
    let empty =
        format!(r#""hash":"blake3:{}","mode":420,"size":0,"type":"file""#, blake3::hash(b""));
    let json = format!(
        r#"{{"entries":[{}],"schema":"onggi.manifest.v1"}}"#,
        entries.replace("FILE", &empty)
    );
    let (digest, manifest) =
        (hex::encode(Sha256::digest(&json)), section(b"ONGGIMAN", json.as_bytes()));
    let key = format!("store/records/{digest}.{}.{}", "0".repeat(32), manifest.len());
    sandbox.write(key, [manifest, section(b"ONGGIRCP", &vec![0; 1 + files])].concat());
    sandbox.run(&format!("pull --json sha256:{digest} out/deep/ready"))
}

#[test]
fn a_manifest_that_leaves_the_destination_is_refused() {
    let sandbox = with_fixture();
    let link = |path: &str, target: &str| {
        format!(r#"{{"path":"{path}","target":"{target}","type":"link"}}"#)
    };
    for (entries, files) in [
        (r#"{"path":"../escaped",FILE}"#.to_owned(), 1),
        (format!(r#"{{"path":"{}",FILE}}"#, sandbox.path("out/escaped").display()), 1),
        (format!(r#"{},{{"path":"a/escaped",FILE}}"#, link("a", "..")), 1),
        (link("a", "/"), 0),
        (format!("{},{}", link("a", "."), link("b", "a/..")), 0),
    ] {
        pull_forged(&sandbox, &entries, files).fails("corrupt").says("the manifest is refused");
        assert!(!sandbox.exists("out"), "{entries}");
    }
    pull_forged(&sandbox, &format!(r#"{{"path":"a",FILE}},{}"#, link("b", "a")), 1).ok();
    assert_eq!(sandbox.names_in("out/deep/ready"), ["a", "b"]);
}

#[test]
fn a_store_from_a_later_release_asks_for_an_upgrade_and_is_left_alone() {
    let sandbox = with_fixture();
    sandbox.write(
        "store/store.json",
        r#"{"format":"onggi.store","version":1,"requires":["sealed-packs"]}"#,
    );
    let before = crate::support::snapshot(&sandbox.path("store"));
    for line in ["ls", "pull model/second out", "push first", "gc --grace 0s"] {
        sandbox.run(line).exits(1).says("sealed-packs").says("upgrade onggi");
    }
    assert_eq!(crate::support::snapshot(&sandbox.path("store")), before);
}
