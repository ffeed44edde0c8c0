//! `diff`, and the example that maps its plan to tensor rows.

use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::support::{Request, Sandbox, Scene, random, weights};

fn number(value: &Value) -> usize {
    value.as_u64().unwrap() as usize
}

#[test]
fn the_plan_rebuilds_the_target_foretells_the_fetch_and_reads_no_payload() {
    let scene = Scene::empty();
    let (model, extra) = (random(1, 3 << 20), random(2, 200_000));
    scene.write("base/model.bin", &model);
    scene.write("base/old-name", &extra);
    scene.write("base/config", "shortened");
    let (front, back) = model.split_at(1 << 20);
    scene.write("target/model.bin", [front, &random(3, 50_001), back].concat());
    scene.write("target/new-name", &extra);
    scene.write("target/config", "short");
    scene.write("target/fresh", "unlike anything");
    scene.chmod("target/config", 0o600);
    let [base, target] =
        ["base", "target"].map(|name| scene.run(&format!("push --ref {name} {name}")).digest());
    scene.proxy.reset();

    let plan = scene.run("diff --ranges --json base target").ok().json();
    assert_eq!(scene.proxy.count(Request::is_write), 0);
    for read in scene.proxy.requests().iter().filter(|request| request.is_pack_read()) {
        assert!(read.range().is_some_and(|range| range.start == 0 && range.end < 1000), "{read:?}");
    }
    assert_eq!(
        [&plan["schema"], &plan["base_manifest"], &plan["manifest"]],
        ["onggi.rangeplan.v1", &base, &target]
    );
    assert_eq!(plan["added"], json!(["fresh", "new-name"]));
    assert_eq!([&plan["removed"], &plan["retyped"]], [&json!(["old-name"]), &json!(["config"])]);

    let mut totals = [0; 3];
    let mut pairs = Vec::new();
    for file in plan["files"].as_array().unwrap() {
        let [path, paired] = ["path", "base"].map(|key| file[key].as_str().unwrap());
        pairs.push((path, paired, number(&file["base_size"])));
        let wanted = scene.read(format!("target/{path}"));
        let (mut rebuilt, mut changed) = (Vec::<u8>::new(), 0);
        for range in file["ranges"].as_array().unwrap() {
            let (offset, length) = (number(&range["offset"]), number(&range["length"]));
            let (kind, from, at) = match range["kind"].as_str().unwrap() {
                "same" => (0, format!("base/{paired}"), offset),
                "elsewhere" => (
                    1,
                    format!("base/{}", range["source_file"].as_str().unwrap()),
                    number(&range["source_offset"]),
                ),
                _ => (2, format!("target/{path}"), offset),
            };
            assert_eq!(offset, rebuilt.len());
            rebuilt.extend(&scene.read(from)[at..at + length]);
            totals[kind] += length;
            changed += if kind == 0 { 0 } else { length };
        }
        assert!(rebuilt == wanted, "{path}");
        assert_eq!(
            file["changed"].as_array().unwrap().iter().map(|run| number(&run[1])).sum::<usize>(),
            changed
        );
    }
    assert_eq!(
        pairs,
        [
            ("config", "config", 9),
            ("fresh", "", 0),
            ("model.bin", "model.bin", 3 << 20),
            ("new-name", "old-name", 200_000)
        ]
    );
    assert_eq!(totals, ["same", "moved", "new"].map(|kind| number(&plan[kind])));
    assert!(totals[0] > 1_200_000 && totals[1] > 2_000_000 && totals[2] < 90_000, "{totals:?}");

    scene.run("pull base old").ok();
    let switched = scene.run("pull --json --base-dir old target new").ok();
    assert_eq!(plan["new_stored"], switched.stat("read_bytes"));
}

#[test]
fn equal_spans_are_the_same_even_if_they_were_stored_apart() {
    let sandbox = Sandbox::new();
    let mut model = random(1, 9 << 20);
    sandbox.write("base/model.bin", &model);
    model[5 << 20] ^= 1;
    sandbox.write("target/model.bin", &model);
    sandbox.run("push --ref base base").ok();
    sandbox.run("push --store other --ref target target").ok();
    sandbox.run("copy --store other --to store target").ok();
    let plan = sandbox.run("diff --json base target").ok().json();
    assert_eq!(plan["files"][0]["changed"], json!([[4 << 20, 4 << 20]]));
}

const ROW: usize = 2048;

fn checkpoint(rows_of_first: usize, data: &[u8]) -> Vec<u8> {
    let tensor = |rows: std::ops::Range<usize>| json!({"dtype": "BF16", "shape": [rows.len(), ROW / 2], "data_offsets": [rows.start * ROW, rows.end * ROW]});
    let header =
        json!({"embed": tensor(0..rows_of_first), "head": tensor(rows_of_first..512)}).to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

#[test]
#[ignore = "needs python3"]
fn the_example_finds_the_changed_rows_or_asks_for_a_reload() {
    let sandbox = Sandbox::new();
    let mut data = weights(1, 512 * ROW);
    sandbox.write("base/model.safetensors", checkpoint(200, &data));
    sandbox.write("reshaped/model.safetensors", checkpoint(300, &data));
    data[400 * ROW..403 * ROW].fill(1);
    sandbox.write("tuned/model.safetensors", checkpoint(200, &data));
    let [base, tuned, _] = ["base", "tuned", "reshaped"]
        .map(|name| sandbox.run(&format!("push --ref {name} {name}")).digest());

    let map = |resident: &str, target: &str| -> Value {
        let plan = sandbox
            .write("plan.json", sandbox.run(&format!("diff --json base {target}")).ok().stdout);
        let output = Command::new("python3")
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/range-plan/changed_rows.py"))
            .arg(resident)
            .args(["base", target].map(|tree| sandbox.path(tree).join("model.safetensors")))
            .stdin(Stdio::from(std::fs::File::open(plan).unwrap()))
            .output()
            .unwrap();
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"))
    };
    let rows = map(&base, "tuned")["rows"].clone();
    let (first, end) = (number(&rows["head"][0][0]), number(&rows["head"][0][1]));
    assert_eq!(rows, json!({"head": [[first, end]]}));
    assert!(first <= 200 && end >= 203 && end - first < 20, "{rows}");
    assert!(map(&tuned, "tuned")["reload"].as_str().unwrap().contains("another base"));
    assert!(map(&base, "reshaped")["reload"].as_str().unwrap().contains("shapes"));
}
