//! The commands in the READMEs, run as they are written.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::{Command, Output};

use crate::support::{Sandbox, assert_same_tree, weights};

const CHECKOUT: &str = env!("CARGO_MANIFEST_DIR");
const ONGGI: &str = env!("CARGO_BIN_EXE_onggi");
const READMES: [&str; 2] = ["README.md", "README.ko.md"];

/// These would build the project again. One is running now, and scripts/check-install does the other.
const LEFT_TO_CARGO: [&str; 2] = ["cargo test --locked", "cargo install --locked --path ."];

fn page(name: &str) -> String {
    fs::read_to_string(Path::new(CHECKOUT).join(name)).unwrap()
}

/// The lines of a page's code blocks in one language, without their comments.
fn code(name: &str, language: &str) -> Vec<String> {
    let text = page(name);
    let blocks = text.split("```").skip(1).step_by(2);
    let blocks = blocks.filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n'));
    let lines = blocks.flat_map(str::lines).map(|line| line.split(" # ").next().unwrap());
    lines.map(|line| line.trim_end().to_owned()).collect()
}

/// A folder with the checkout's examples, and the build and checkpoint that a reader would bring.
fn workplace() -> Sandbox {
    let sandbox = Sandbox::new();
    symlink(Path::new(CHECKOUT).join("examples"), sandbox.path("examples")).unwrap();
    symlink(ONGGI, sandbox.mkdir("bin", 0o755).join("onggi")).unwrap();
    sandbox.mkdir("tmp", 0o755);
    sandbox.write("build/model.bin", weights(1, 300_000));
    sandbox.write("checkpoint/model.safetensors", weights(2, 1000));
    sandbox
}

/// Runs lines in one shell, which stops at the first that fails. Both streams go to stdout.
fn shell(sandbox: &Sandbox, lines: &[String]) -> (bool, String) {
    let path = format!("{}:{}", sandbox.path("bin").display(), std::env::var("PATH").unwrap());
    let mut sh = Command::new("sh");
    sh.arg("-ec").arg(format!("exec 2>&1\n{}", lines.join("\n"))).current_dir(sandbox.root());
    sh.env_clear().env("PATH", path).env("ONGGI", ONGGI).env("TMPDIR", sandbox.path("tmp"));
    let Output { status, stdout, .. } = sh.output().unwrap();
    (status.success(), String::from_utf8(stdout).unwrap())
}

/// Whether `line` is `shown`, in which `…` stands for any text.
fn is_shown_as(line: &str, shown: &str) -> bool {
    let Some((start, rest)) = shown.split_once('…') else { return line == shown };
    line.strip_prefix(start).is_some_and(|line| {
        (0..=line.len()).filter_map(|at| line.get(at..)).any(|end| is_shown_as(end, rest))
    })
}

#[test]
fn both_languages_have_the_same_commands_and_output() {
    for language in ["sh", "text"] {
        let [english, korean] = READMES.map(|name| code(name, language));
        assert!(!english.is_empty());
        assert_eq!(english, korean);
    }
}

#[test]
fn the_commands_run_and_print_what_is_shown() {
    for name in READMES {
        let sandbox = workplace();
        let mut lines = code(name, "sh");
        let count = lines.len();
        lines.retain(|line| !LEFT_TO_CARGO.contains(&line.as_str()));
        assert_eq!(lines.len(), count - LEFT_TO_CARGO.len());

        // The reader fills in the template before going on.
        let edit = lines.iter().position(|line| line.contains("profile template")).unwrap() + 1;
        let (is_ok, output) = shell(&sandbox, &lines[..edit]);
        assert!(is_ok, "{output}");
        for shown in code(name, "text") {
            assert!(output.lines().any(|line| is_shown_as(line, &shown)), "{shown} in {output}");
        }
        assert_eq!(fs::read_dir(sandbox.path("tmp")).unwrap().count(), 0);
        assert!(String::from_utf8(sandbox.read("profile.yaml")).unwrap().contains("firmware: <"));
        sandbox.write("profile.yaml", page("examples/quick-start/request.yaml"));

        let (is_ok, output) = shell(&sandbox, &lines[edit..]);
        assert!(is_ok, "{output}");
        assert_same_tree(&sandbox.path("build"), &sandbox.path("models/ready"));
    }
}

#[test]
fn the_pipeline_publishes_what_the_dry_run_finds() {
    let sandbox = workplace();
    let (is_ok, output) = shell(&sandbox, &code("examples/README.md", "sh"));
    assert!(is_ok && output.ends_with("every firmware has a build\n"), "{output}");

    let prepare = "prepare --request request.yaml --dir ready llama/rngd/2026.4.0/b4-s256";
    let report = sandbox.run(prepare).ok().json();
    let checkpoint = sandbox.run("digest checkpoint").digest();
    assert_eq!(report["selection"]["profile"]["model_source"], checkpoint);
    assert_same_tree(&sandbox.path("build"), &sandbox.path("ready"));

    let upgrade = "examples/dry-run/check-fleet request.yaml 'llama/*' 2026.5.0 2026.4.0";
    let (is_ok, output) = shell(&sandbox, &[format!("ONGGI_STORE=store {upgrade}")]);
    assert!(!is_ok && output.ends_with("fails for firmware 2026.5.0\n"), "{output}");
    assert!(output.contains("wanted 2026.5.0, found 2026.4.0"), "{output}");
}

#[test]
fn the_pipeline_gives_each_profile_a_ref_of_its_own() {
    let sandbox = workplace();
    let options = page("examples/pipeline/options.txt");
    let publish = |sdk: &str, options: &str| {
        sandbox.write("options.txt", options);
        let line = format!(
            "ONGGI_STORE=store RUNTIME=r SDK={sdk} COMPILER=c FIRMWARE=1.0 \
             examples/pipeline/publish llama checkpoint options.txt build >request.yaml"
        );
        let (is_ok, output) = shell(&sandbox, &[line]);
        assert!(is_ok, "{output}");
        let report = sandbox.run("prepare --plan-only --request request.yaml llama/*").ok().json();
        assert_eq!(report["selection"]["compatible"].as_array().unwrap().len(), 1);
        report["selection"]["refs"][0].as_str().unwrap().to_owned()
    };
    let variants = [("1", options.clone()), ("1", options.replace("tp=1", "tp=2")), ("2", options)];
    let publish_all = || variants.each_ref().map(|(sdk, options)| publish(sdk, options));
    let refs = publish_all();
    assert_eq!(refs[0], "llama/rngd/1.0/b4-s256");
    assert!(refs[0] != refs[1] && refs[1] != refs[2] && refs[0] != refs[2], "{refs:?}");

    // A rebuild moves its own ref, also once the plain name is free again.
    sandbox.write("build/model.bin", weights(3, 1000));
    assert_eq!(publish_all(), refs);
    sandbox.run(&format!("rm-ref {}", refs[0])).ok();
    assert_eq!(publish(variants[1].0, &variants[1].1), refs[1]);
}

#[test]
fn the_pipeline_leaves_the_plain_ref_to_a_job_that_took_it_meanwhile() {
    let sandbox = workplace();
    let plain = "llama/rngd/1.0/b4-s256";
    // Runs the other job just before the first push, when `publish` has seen the name free.
    let racing = format!(
        "#!/bin/sh\n\
         if [ $1 = push ] && [ ! -e other ]; then \"$ONGGI\" push --ref {plain} checkpoint >other; fi\n\
         exec \"$ONGGI\" \"$@\"\n"
    );
    sandbox.write("racing.sh", racing);
    let lines = [
        "install -D racing.sh racing/onggi",
        "export PATH=$PWD/racing:$PATH ONGGI_STORE=store RUNTIME=r SDK=s COMPILER=c FIRMWARE=1.0",
        "examples/pipeline/publish llama checkpoint examples/pipeline/options.txt build",
    ];
    let (is_ok, output) = shell(&sandbox, &lines.map(String::from));
    assert!(is_ok && output.contains(&format!("# {plain}-")), "{output}");
    sandbox.run(&format!("pull {plain} out")).ok();
    assert_same_tree(&sandbox.path("checkpoint"), &sandbox.path("out"));
}
