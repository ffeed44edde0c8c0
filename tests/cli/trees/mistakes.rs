//! Source trees that are not the model that their owner takes them for.

use serde_json::json;

use crate::support::{Outcome, Sandbox, is_root};

fn with_files(paths: &[&str]) -> Sandbox {
    let sandbox = Sandbox::new();
    for path in paths {
        sandbox.write(format!("src/{path}"), path);
    }
    sandbox
}

fn lfs_pointer() -> String {
    format!("version https://git-lfs.github.com/spec/v1\noid sha256:{}\nsize 9\n", "a".repeat(64))
}

fn index(shards: &[&str]) -> String {
    let map: serde_json::Map<_, _> =
        shards.iter().map(|it| (format!("{it}.weight"), json!(it))).collect();
    json!({"metadata": {"total_size": 1}, "weight_map": map}).to_string()
}

/// `--strict` refuses `src` before it makes a store. Otherwise it is stored whole, with a warning.
#[track_caller]
fn assert_warned(sandbox: &Sandbox, expected: &[&str]) {
    let says_all = |outcome| expected.iter().fold(outcome, |it: Outcome, text| it.says(text));
    says_all(sandbox.run("push --json --strict --ref tree src").fails("invalid_input"));
    assert!(!sandbox.exists("store"));
    let digest = says_all(sandbox.run("digest src")).says("warning: ").digest();
    let pushed = sandbox.run("push --quiet --normalize-modes --ref tree src");
    assert_eq!(says_all(pushed).digest(), digest);
    sandbox.run("pull tree out").ok();
    sandbox.assert_same("src", "out");
}

#[test]
fn pointers_in_place_of_weights_are_named_with_the_command_that_fetches_them() {
    let annex = format!("/annex/objects/SHA256E-s9--{}.bin\n", "a".repeat(64));
    for (name, content, command) in [
        ("model.safetensors", lfs_pointer(), "git lfs pull"),
        ("onnx/model", lfs_pointer().replace('\n', "\r\n"), "git lfs pull"),
        ("model.bin", annex, "git annex get"),
        ("model.bin.dvc", "outs:\n- path: model.bin\n".into(), "dvc pull"),
    ] {
        let sandbox = with_files(&["config.json"]);
        sandbox.write(format!("src/{name}"), content);
        assert_warned(&sandbox, &[name, command]);
    }
}

#[test]
fn unfinished_downloads_are_named() {
    for (name, flag) in [
        ("blobs/123.incomplete", "--exclude '*.incomplete'"),
        (".cache/huggingface/download/x.incomplete", "--exclude '*.incomplete'"),
        ("model.gguf.part", "--exclude '*.part'"),
        ("model.gguf.aria2", "--exclude '*.aria2'"),
    ] {
        assert_warned(&with_files(&["config.json", name]), &[name, "unfinished", flag]);
    }
}

#[test]
fn missing_shards_are_named() {
    for name in ["model.safetensors.index.json", "model.safetensors.index.fp16.json"] {
        let sandbox = with_files(&["unet/a.safetensors", "b.safetensors"]);
        sandbox.write(format!("src/unet/{name}"), index(&["a.safetensors", "b.safetensors"]));
        assert_warned(&sandbox, &[&format!("missing: unet/b.safetensors (named by unet/{name})")]);
    }
    let split = with_files(&["m-00001-of-00003.gguf", "m-00003-of-00003.gguf"]);
    assert_warned(&split, &["1 of the 3 that include m-00001-of-00003.gguf"]);

    let linked = with_files(&["a.bin"]);
    linked.write("src/blobs/1", index(&["a.bin", "b.bin"]));
    linked.link("src/model.bin.index.json", "blobs/1");
    assert_warned(&linked, &["missing: b.bin"]);
    linked.write("src/b.bin", "");
    linked.run("push --strict src").ok();
    linked.run("push --strict --exclude b.bin src").exits(2).says("missing: b.bin");
}

#[test]
fn the_exclude_that_is_offered_gives_the_digest_of_a_clean_copy() {
    for (junk, kept, pattern) in [
        (".git/HEAD", "a", ".git/"),
        ("sub/.git", "sub/a", ".git"),
        (".hg/dirstate", "a", ".hg/"),
        (".svn/wc.db", "a", ".svn/"),
        (".cache/huggingface/download/a.metadata", "a", ".cache/"),
        ("m/.cache/huggingface/.gitignore", "m/.cache/kernel", "'**/.cache/huggingface/'"),
        ("lost+found/#12", "a", "lost+found/"),
    ] {
        let sandbox = with_files(&[junk, kept]);
        assert_warned(&sandbox, &[&format!("pass --exclude {pattern}")]);
        let push =
            format!("push --strict --normalize-modes --exclude {} src", pattern.trim_matches('\''));
        assert_eq!(sandbox.run(&push).digest(), with_files(&[kept]).run("digest src").digest());
    }
}

#[test]
fn files_that_only_resemble_mistakes_pass_strict() {
    let sandbox = with_files(&[
        ".gitattributes",
        ".cache/kernel",
        "huggingface/a",
        "x.part/a",
        "data",
        "data.dvc",
        "search.index.json",
        "m-00000-of-00002.gguf",
        "m-00001-of-00002.gguf",
        "best-1-of-3.bin",
        "real/a.bin",
        "w-00001-of-00009.bin",
    ]);
    sandbox.write("src/README.md", format!("A pointer looks like this:\n{}", lfs_pointer()));
    sandbox.link("src/linked", "real");
    let shards = ["./../real/a.bin", "../linked/a.bin", "../w-00001-of-00009.bin"];
    sandbox.write("src/sub/model.bin.index.json", index(&shards));
    sandbox.run("push --strict --ref tree src").ok().never_says("warning");
}

#[test]
fn warnings_are_few_however_many_files_have_the_fault() {
    let sandbox = Sandbox::new();
    for n in 100..200 {
        sandbox.write(format!("src/{n}/\u{1b}[2J.bin"), lfs_pointer());
        sandbox.write(format!("src/{n}/x.incomplete"), "");
        sandbox.write(format!("src/{n}/x.index.json"), index(&["a", "b", "c", "d", "e"]));
        sandbox.write(format!("src/{n}/.git/HEAD"), "");
    }
    let outcome = sandbox.run("digest --quiet src").ok().says("and 97 more").never_says("\u{1b}");
    assert!(outcome.stderr.lines().count() == 4 && outcome.stderr.len() < 1500, "{outcome}");
}

#[test]
fn strict_refuses_what_other_users_cannot_read() {
    let sandbox = with_files(&["key"]);
    sandbox.chmod("src/key", 0o600);
    sandbox.run("push --json --strict src").fails("invalid_input").says("--normalize-modes");
    sandbox.run("push --strict --normalize-modes src").ok();
}

#[test]
fn a_volume_with_only_lost_and_found_is_empty() {
    let sandbox = Sandbox::new();
    for mode in [0o700, 0] {
        sandbox.mkdir("volume/lost+found", mode);
        for command in ["push", "digest"] {
            sandbox
                .run(&format!("{command} --json volume"))
                .fails("invalid_input")
                .says("is empty");
        }
    }
    assert!(!sandbox.exists("store"));
}

#[test]
fn an_unreadable_folder_is_refused_with_the_exclude_for_it() {
    let sandbox = with_files(&["model.bin"]);
    let run = |line: &str| match is_root() {
        true => sandbox.command(line).user(65534).run(),
        false => sandbox.run(line),
    };
    let clean = run("digest src").digest();
    sandbox.mkdir("src/lost+found", 0);
    run("digest --json src").fails("denied").says("--exclude /lost+found");
    assert_eq!(run("digest --exclude /lost+found src").digest(), clean);
    sandbox.mkdir("src/a[1]", 0);
    run("digest src").exits(1).says(r"--exclude '/a\[1\]'");
    assert_eq!(run(r"digest --exclude /lost+found --exclude /a\[1\] src").digest(), clean);
}

#[test]
fn what_into_keeps_at_the_top_of_a_volume_is_left_out() {
    let sandbox = with_files(&[".onggi-into-lock", ".onggi-into-staging/x.incomplete"]);
    sandbox.mkdir("src/lost+found", 0);
    sandbox.run("push --json src").fails("invalid_input").says("src is empty");

    let content = ["kernel.blob", "sub/.onggi-into-lock"];
    for name in content {
        sandbox.write(format!("src/{name}"), name);
    }
    let clean = with_files(&content).run("digest src").digest();
    assert_eq!(sandbox.run("digest src").never_says("warning").digest(), clean);
    assert_eq!(sandbox.run("push --strict --normalize-modes --ref cache src").digest(), clean);
    sandbox.run("pull cache out").ok();
    assert_eq!(sandbox.names_in("out"), ["kernel.blob", "sub"]);
    assert_eq!(sandbox.names_in("out/sub"), [".onggi-into-lock"]);

    sandbox.write("src/.onggi-into-receipt-next", "");
    sandbox.run("push --json src").fails("invalid_input").says("partly filled");
}
