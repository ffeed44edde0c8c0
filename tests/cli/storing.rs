//! What a push sends, and what comes back.

use std::fs::File;
use std::os::unix::fs::FileExt;

use crate::support::{
    ALWAYS, Fault, Request, Sandbox, Scene, assert_same_tree, profile, random, size_of_tree,
    weights,
};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// Pushes one file under `name`, checks that it comes back, and returns the bytes written.
fn stored(sandbox: &Sandbox, name: &str, content: &[u8]) -> usize {
    sandbox.write(format!("{name}/model.bin"), content);
    let written =
        sandbox.run(&format!("push --json --ref {name} {name}")).ok().stat("written_bytes");
    sandbox.run(&format!("pull --no-sync {name} out/{name}")).ok();
    sandbox.assert_same(name, &format!("out/{name}"));
    written as usize
}

pub fn retiled(content: &[u8], tile: usize) -> Vec<u8> {
    let mut tiles: Vec<_> = content.chunks(tile).collect();
    tiles.sort_by_key(|tile| *blake3::hash(&tile[..16]).as_bytes());
    tiles.concat()
}

#[test]
fn weights_compress_alike_at_any_offset_and_width() {
    let sandbox = Sandbox::new();
    for phase in 0..4 {
        let bf16 = weights(phase as u64, 512 * KIB);
        let f32: Vec<u8> = bf16.chunks(2).flat_map(|word| [0, 0, word[0], word[1]]).collect();
        let narrow =
            stored(&sandbox, &format!("bf16-{phase}"), &[&random(9, phase), &bf16[..]].concat());
        let wide =
            stored(&sandbox, &format!("f32-{phase}"), &[&random(9, phase), &f32[..]].concat());
        // The test's weights have ten bits of entropy in sixteen.
        assert!(narrow < bf16.len() * 65 / 100, "{narrow} bytes at phase {phase}");
        assert!(wide < bf16.len() * 68 / 100, "{wide} bytes at phase {phase}");
    }
}

#[test]
fn scattered_changes_at_odd_offsets_keep_their_phase() {
    let sandbox = Sandbox::new();
    let original = weights(2, 2 * MIB);
    stored(&sandbox, "original", &original);
    let mut edited = original.clone();
    edited.iter_mut().step_by(30_000).for_each(|byte| *byte ^= 1);
    let written = stored(&sandbox, "edited", &edited) as u64;
    let new = sandbox.run("diff --json original edited").ok().json()["new"].as_u64().unwrap();
    assert!(written < new * 66 / 100, "{written} bytes for {new} new ones");
}

#[test]
fn zeros_text_and_repeats_cost_little_and_noise_hardly_grows() {
    let sandbox = Sandbox::new();
    let text: String =
        (0..30_000).map(|n| format!("<layer id=\"{n}\" type=\"MatMul\"/>\n")).collect();
    let block = random(1, 300 * KIB);
    assert_eq!(stored(&sandbox, "zeros", &vec![0; 9 * MIB]), 0);
    assert!(stored(&sandbox, "text", text.as_bytes()) < text.len() / 10);
    assert!(stored(&sandbox, "repeats", &block.repeat(30)) < 2 * block.len());
    assert!(stored(&sandbox, "ones", &vec![0xff; 9 * MIB]) < 20 * KIB);
    assert!(stored(&sandbox, "noise", &random(2, MIB)) < MIB + MIB / 100);
}

#[test]
fn a_sparse_file_is_stored_as_the_same_bytes_without_holes_are() {
    let sandbox = Sandbox::new();
    let mut content = vec![0; 9 * MIB + 5];
    sandbox.write("sparse/model.bin", "");
    let file = File::options().write(true).open(sandbox.path("sparse/model.bin")).unwrap();
    file.set_len(content.len() as u64).unwrap();
    // Holes come first and last, and end within a slice, at a span's edge and in its overhang.
    for (at, len) in [(300 * KIB + 1, 10), (4 * MIB, 600 * KIB), (8 * MIB + 9 * KIB, 5000)] {
        content[at..at + len].copy_from_slice(&random(at as u64, len));
        file.write_all_at(&content[at..at + len], at as u64).unwrap();
    }
    sandbox.write("dense/model.bin", content);
    let digest = sandbox.run("push --normalize-modes --ref sparse sparse").digest();
    sandbox.run("pull --no-sync sparse out").ok();
    assert!(sandbox.read("out/model.bin") == sandbox.read("dense/model.bin"));
    assert_eq!(sandbox.run("digest sparse").digest(), digest);
    assert_eq!(sandbox.run("digest dense").digest(), digest);
    // Under another digest, so that it is found chunk by chunk.
    sandbox.write("dense/empty", "");
    assert_eq!(sandbox.run("push --json dense").ok().stat("written_bytes"), 0);
}

#[test]
fn files_that_end_at_or_near_a_span_come_back() {
    let sandbox = Sandbox::new();
    let content = random(1, 8 * MIB + 1);
    for len in [0, 1, 4 * MIB - 1, 4 * MIB, 4 * MIB + 1, 8 * MIB, 8 * MIB + 1] {
        sandbox.write(format!("tree/{len}"), &content[..len]);
    }
    sandbox.write("tree/zeros-last", [&content[..4 * MIB - 5], &[0; 100 * KIB][..]].concat());
    sandbox.run("push --ref tree tree").ok();
    sandbox.run("pull --no-sync tree out").ok();
    sandbox.assert_same("tree", "out");
    assert!(size_of_tree(&sandbox.path("store")) < 9 * MIB as u64);
}

#[test]
fn frames_that_follow_each_other_in_the_store_but_not_in_the_tree_come_back() {
    let scene = Scene::empty();
    // Each file is whole frames of one stream, which end on and off the edges of aligned blocks.
    let parts = [256 * KIB, 256 * KIB + 1, 700 * KIB, 230 * KIB].map(|len| random(len as u64, len));
    for (n, part) in parts.iter().enumerate() {
        scene.write(format!("tree/{n}.bin"), part);
    }
    scene.run("push --ref parts tree").ok();
    scene.write("tree/2.bin", [&parts[2][..], &[0; 20 * KIB], &parts[3]].concat());
    scene.write("tree/3.bin", "");
    scene.run("push --ref mixed tree").ok();
    for (dest, flags) in [("plain", ""), ("cold", "--cache cache"), ("warm", "--cache cache")] {
        let pulled = scene.run(&format!("pull -v --no-sync {flags} mixed {dest}")).ok();
        assert_same_tree(&scene.path("tree"), &scene.path(dest));
        assert!(!pulled.stderr.contains("fetching them again"), "{}", pulled.stderr);
    }
}

#[test]
fn pushing_a_tree_again_uploads_no_payload() {
    let scene = Scene::with_variants();
    scene.write("profile.json", crate::support::profile().to_string());
    for line in
        ["push --ref a a", "push --ref other b", "push --profile profile.json --ref c b", "push a"]
    {
        scene.run(line).ok();
    }
    assert_eq!(scene.proxy.count(Request::is_pack_write), 0);
}

#[test]
fn a_retiled_build_is_found_in_many_packs_and_read_once() {
    let scene = Scene::empty();
    let content = random(1, 62 * MIB);
    stored(&scene, "decode", &content);
    // A push this large probes the server, and this one does not check CRC32C.
    let by_crc32c = |request: &Request| request.headers.contains_key("x-amz-checksum-crc32c");
    assert_eq!(scene.proxy.count(by_crc32c), 1);
    // Five full packs take a request each, and the sixth one more for its head.
    assert_eq!(scene.proxy.count(Request::is_pack_read), 7);
    let written = stored(&scene, "prefill", &retiled(&content, 64 * KIB));
    assert!(written < content.len() / 6, "{written} bytes");

    scene.proxy.reset();
    let pulled = scene.run("pull --json --no-sync prefill again").ok();
    let on_the_wire: u64 = scene.proxy.requests().iter().map(|request| request.down).sum();
    assert!(pulled.stat("read_bytes") <= on_the_wire);
    assert!(on_the_wire < (content.len() + written + MIB) as u64, "{on_the_wire} bytes");
    assert!(pulled.stat("requests") < 30);
    // The tiles' edges are not needed from the first build, and yet its full packs are read whole.
    let is_whole = |range: std::ops::Range<u64>| range.start == 0 && range.end > 11 * MIB as u64;
    assert_eq!(
        scene.proxy.count(|read| read.is_pack_read() && read.range().is_some_and(is_whole)),
        5
    );
    assert_eq!(pulled.stat("requests"), scene.proxy.requests().len() as u64);
}

#[test]
fn a_pack_that_is_gone_or_cut_short_is_not_reused() {
    let scene = Scene::with_variants();
    let packs: Vec<_> =
        scene.s3.keys().into_iter().filter(|key| key.starts_with("packs/")).collect();
    scene.s3.delete(&packs[0]);
    let content = scene.s3.get(&packs[1]).unwrap();
    scene.s3.put(&packs[1], &content[..content.len() - 1]);
    scene.run("push --ref again b").ok();
    scene.run("pull again out").ok();
    scene.assert_same("b", "out");
}

#[test]
fn many_pushes_leave_few_index_objects_and_all_still_deduplicate() {
    let sandbox = Sandbox::new();
    for n in 0..40 {
        sandbox.write(format!("tree-{n}/file"), random(n, 10 * KIB));
        sandbox.write(format!("all/{n}"), random(n, 10 * KIB));
        sandbox.run(&format!("push tree-{n}")).ok();
    }
    assert!(sandbox.names_in("store/index").len() <= 18);
    assert_eq!(sandbox.run("push --json all").ok().stat("written_bytes"), 0);
}

#[test]
fn any_ref_name_works_beside_any_other() {
    let sandbox = Sandbox::new();
    let long = "가".repeat(170);
    let names = [
        "llama",
        "llama/b4",
        "Llama",
        "../up",
        "a%2fb?c#d",
        "라마/디코드",
        &long,
        &format!("{long}x"),
    ];
    for name in names {
        sandbox.write("tree/name", name);
        sandbox.command("push tree --ref").arg(name).run().ok();
    }
    for (n, name) in names.into_iter().enumerate() {
        sandbox.command("pull").arg(name).arg(n.to_string()).run().ok();
        assert_eq!(sandbox.read(format!("{n}/name")), name.as_bytes());
    }
    let listed = |pattern: &str| {
        let refs = sandbox.command("ls --json").arg(pattern).run().ok().json()["refs"].clone();
        refs.as_array()
            .unwrap()
            .iter()
            .map(|row| row["name"].as_str().unwrap().to_owned())
            .collect::<Vec<_>>()
    };
    assert_eq!(listed("*").len(), names.len());
    assert_eq!(listed("llama*"), ["llama", "llama/b4"]);
    assert_eq!(listed(&format!("{long}*x")), [format!("{long}x")]);
    assert!(listed("nothing*").is_empty());
}

#[test]
fn a_store_or_cache_is_never_pushed_or_replaced_along_with_a_folder() {
    let sandbox = Sandbox::new();
    sandbox.write("tree/file", "x");
    sandbox.run("push --json --store tree/store tree").fails("invalid_input").says("--exclude it");
    let pushed =
        sandbox.run("push --store tree/store --exclude /store --exclude tree/file --ref t tree");
    pushed.ok().says("'tree/file' left out nothing");
    sandbox.run("pull --store tree/store t out").ok();
    sandbox.run("copy --store tree/store --to out/store t").ok();
    sandbox.link("elsewhere", "out/store");
    sandbox.run("pull --json --replace --store elsewhere t out").fails("invalid_input");
    assert!(sandbox.exists("out/store/store.json"));
    sandbox.run("pull --json --store tree/store --cache new/cache t new").fails("invalid_input");
    assert!(!sandbox.exists("new"));
}

#[test]
fn verify_finds_damage_that_only_a_cache_or_a_copy_would_meet() {
    let scene = Scene::empty();
    scene.write("both/used", random(1, 50_000));
    scene.write("both/unused", random(2, 50_000));
    scene.write("one/used", random(1, 50_000));
    for line in ["push both", "push --ref one one", "verify one"] {
        scene.run(line).ok();
    }
    let pack = scene.s3.keys().into_iter().find(|key| key.starts_with("packs/")).unwrap();
    let whole = scene.s3.get(&pack).unwrap();
    // In the chunk table, and in the other file's part of the frame.
    for at in [200, 10_000] {
        let mut damaged = whole.clone();
        damaged[at] ^= 1;
        scene.s3.put(&pack, damaged);
        scene.run(&format!("pull one out-{at}")).ok();
        scene.run("verify --json one").fails("corrupt");
    }
}

#[test]
fn files_that_differ_only_in_trailing_zeros_stay_apart() {
    let sandbox = Sandbox::new();
    for zeros in [0, 1, 500] {
        stored(&sandbox, &zeros.to_string(), &[&b"text"[..], &vec![0; zeros]].concat());
    }
}

#[test]
fn a_read_only_gateway_can_be_pulled_from() {
    let scene = Scene::with_variants();
    scene.proxy.inject(ALWAYS, Request::is_write, Fault::Refuse(405, "MethodNotAllowed"));
    scene.run("pull a out").ok();
    scene.assert_same("a", "out");
    scene.run("push --json a").fails("denied");
}

/// Pushes two builds that share every other file, and pulls the second. Returns the bytes read and
/// the requests for them.
fn pull_interleaved(shared: usize, own: usize, pairs: u64) -> (usize, usize) {
    let scene = Scene::empty();
    scene.write("request.json", profile().to_string());
    for (build, seed) in [("first", 1000), ("second", 2000)] {
        for n in 0..pairs {
            scene.write(format!("{build}/{n:03}.bin"), random(n, shared));
            scene.write(format!("{build}/{n:03}.code"), random(seed + n, own));
        }
        scene.run(&format!("push --profile request.json --ref {build} {build}")).ok();
    }
    let plan = scene.run("prepare --request request.json --plan-only second").ok();
    scene.proxy.reset();
    let read = scene.run("pull --json --no-sync second out").ok().stat("read_bytes");
    assert_same_tree(&scene.path("second"), &scene.path("out"));
    assert_eq!(plan.json()["plan"]["fetch_bytes"], read);
    (read as usize, scene.proxy.count(Request::is_pack_read))
}

#[test]
fn small_changes_all_over_a_pack_leave_it_one_request() {
    // One full pack, and a head and a run each for the rest and for the changes.
    assert_eq!(pull_interleaved(512 * KIB, 24 * KIB, 26).1, 5);
}

#[test]
fn saving_requests_adds_at_most_a_small_share_to_the_bytes_read() {
    let wanted = 30 * (256 + 100) * KIB;
    let (read, _) = pull_interleaved(256 * KIB, 100 * KIB, 30);
    assert!((wanted..wanted + wanted / 32).contains(&read), "{read} bytes for {wanted}");
}
