//! Profiles as people write them.

use serde_json::json;

use crate::support::{Outcome, Sandbox, Scene, profile};

/// The test profile as YAML, with some values written anew.
fn yaml(changes: &[(&str, &str)]) -> String {
    let line = |(key, value): (&String, &serde_json::Value)| {
        let changed = changes.iter().find(|change| change.0 == key);
        let plain = value.as_str().map_or(value.to_string(), str::to_owned);
        format!("{key}: {}\n", changed.map_or(&*plain, |change| change.1))
    };
    profile().as_object().unwrap().iter().map(line).collect()
}

fn push(sandbox: &Sandbox, profile: impl AsRef<[u8]>) -> Outcome {
    sandbox.write("src/model.bin", "weights");
    sandbox.write("profile.json", profile);
    sandbox.run("push --ref model --profile profile.json src")
}

fn plan(sandbox: &Sandbox, request: impl AsRef<[u8]>) -> Outcome {
    sandbox.write("request.json", request);
    sandbox.run("prepare --plan-only --request request.json model")
}

#[test]
fn any_encoding_or_syntax_gives_the_clean_files_result() {
    let sandbox = Sandbox::new();
    let digest = push(&sandbox, profile().to_string()).digest();
    for clean in [format!("{:#}\n", profile()), yaml(&[])] {
        let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
        let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [clean.into_bytes(), windows.into_bytes(), utf16] {
            assert_eq!(push(&sandbox, &bytes).digest(), digest);
            assert_eq!(plan(&sandbox, &bytes).ok().json()["selection"]["profile"], profile());
        }
    }
}

#[test]
fn a_dash_reads_stdin() {
    let sandbox = Sandbox::new();
    let digest = push(&sandbox, yaml(&[])).digest();
    let piped = |line| sandbox.command(line).stdin(yaml(&[])).run().ok();
    assert_eq!(piped("push --ref again --profile - src").digest(), digest);
    assert_eq!(
        piped("prepare --plan-only --request - model").json()["selection"]["manifest"],
        digest
    );
    piped("profile check -").says("rngd-pd@fafd820");
}

#[test]
fn yaml_values_are_the_text_as_written() {
    let sandbox = Sandbox::new();
    let with_sdk = |sdk| yaml(&[("sdk", sdk), ("firmware", "010"), ("layout", "no")]);
    push(&sandbox, with_sdk("2.10")).ok();
    let read = &plan(&sandbox, with_sdk("'2.10'")).ok().json()["selection"]["profile"];
    assert_eq!([&read["sdk"], &read["firmware"], &read["layout"]], ["2.10", "010", "no"]);
    let report = plan(&sandbox, with_sdk("2.1")).fails("no_match").json();
    let expected = json!([{"field": "sdk", "wanted": "2.1", "found": "2.10"}]);
    assert_eq!(report["selection"]["rejected"][0]["mismatches"], expected);
}

#[test]
fn a_json_number_for_text_is_refused_saying_to_quote_it() {
    let request = profile().to_string().replace(r#""sdk":"2026.4.0""#, r#""sdk":2.10"#);
    plan(&Sandbox::new(), request).fails("invalid_input").says("sdk").says(r#"quote it: "2.10""#);
}

#[test]
fn what_templates_add_to_a_value_changes_nothing() {
    let sandbox = Sandbox::new();
    let lower = format!("sha256:{}", "ab".repeat(32));
    let clean = push(&sandbox, yaml(&[("options", &lower)])).digest();
    let upper = lower.to_uppercase();
    let untidy =
        [("tp", "\"1\""), ("options", &upper), ("sdk", "\"2026.4.0\\n\""), ("device", "'rngd '")];
    assert_eq!(push(&sandbox, yaml(&untidy)).digest(), clean);
}

#[test]
fn a_misspelt_or_repeated_key_is_named_with_its_line() {
    let sandbox = Sandbox::new();
    let misspelt = format!("# ours\nfirmwre: 1\n{}", yaml(&[]).replace("firmware:", "#"));
    plan(&sandbox, misspelt)
        .fails("invalid_input")
        .says("request.json: line 2: unknown key 'firmwre'; did you mean 'firmware'?");
    plan(&sandbox, yaml(&[]) + "batch: 8")
        .fails("invalid_input")
        .says("line 15: batch is given twice");
}

#[test]
fn an_invalid_profile_is_refused_before_the_store_is_opened() {
    let scene = Scene::empty();
    scene.write("src/model.bin", "weights");
    let zeros = format!("sha256:{}", "0".repeat(64));
    for (key, value) in [
        ("device", "''"),
        ("sdk", "'*'"),
        ("firmware", "unknown"),
        ("layout", "\"a\\e[2J\""),
        ("runtime", "<runtime>"),
        ("options", "sha256:abc"),
        ("model_source", &zeros),
        ("tp", "0"),
    ] {
        scene.write("bad.yaml", yaml(&[(key, value)]));
        for line in [
            "push --json --ref model --profile bad.yaml src",
            "prepare --request bad.yaml --dir out model",
            "prefetch --json --cache cache --request bad.yaml model",
            "profile check --json bad.yaml",
        ] {
            scene.run(line).fails("invalid_input").says(&format!(": {key} ")).never_says("\u{1b}");
        }
    }
    scene.write("good.yaml", yaml(&[]));
    for flags in ["--request absent.yaml", "--request src", "--request good.yaml --set tp=0"] {
        scene.run(&format!("prepare {flags} --dir out model")).fails("invalid_input");
    }
    assert_eq!(scene.proxy.requests().len(), 0);
    assert_eq!(scene.names_in("."), ["bad.yaml", "good.yaml", "src"]);
}

#[test]
fn a_profile_past_the_limit_is_refused_without_being_read_whole() {
    let sandbox = Sandbox::new();
    let padded = |len: usize| format!("{}{}", yaml(&[]), "#".repeat(len - yaml(&[]).len()));
    push(&sandbox, padded(64 << 10)).ok();
    push(&sandbox, padded((64 << 10) + 1)).exits(2).says("64 KiB");
    let huge = std::fs::File::create(sandbox.path("huge")).unwrap();
    huge.set_len(1 << 40).unwrap();
    sandbox.run("profile check huge").exits(2).says("64 KiB");
}

#[test]
fn the_template_passes_the_check_only_when_it_is_filled_in() {
    let sandbox = Sandbox::new();
    let template = sandbox.run("profile template").ok().stdout;
    sandbox.write("profile.yaml", &template);
    sandbox.run("profile check profile.yaml").exits(2).says("placeholder");

    let fill = |line: &str| match (line.split_once(": <"), line.split_once('>')) {
        (Some((key, _)), Some((_, rest))) => format!("{key}: {}{rest}\n", profile()[key]),
        _ => format!("{line}\n"),
    };
    sandbox.write("profile.yaml", template.lines().map(fill).collect::<String>());
    assert_eq!(sandbox.run("profile check --json profile.yaml").ok().json()["profile"], profile());
    assert!(!sandbox.exists("store"));
}

#[test]
fn a_range_is_warned_of_wherever_it_is_read_and_still_compared_exactly() {
    let sandbox = Sandbox::new();
    let ranged = yaml(&[("firmware", "'>=1.0,<2'")]);
    let warned = |outcome: Outcome| outcome.says("firmware is '>=1.0,<2'").says("compared exactly");
    sandbox.write("src/model.bin", "weights");
    sandbox.write("profile.json", &ranged);
    warned(sandbox.run("push --json --strict --profile profile.json src").fails("invalid_input"));
    assert!(!sandbox.exists("store"));

    warned(push(&sandbox, &ranged).ok());
    warned(plan(&sandbox, &ranged).ok());
    warned(sandbox.run("profile check profile.json").ok());
    plan(&sandbox, yaml(&[("firmware", "1.5")])).fails("no_match").never_says("compared exactly");
    let set = sandbox.run("prepare --plan-only --request request.json --set firmware=1.* model");
    set.fails("no_match").says("firmware is '1.*', which looks like a range");
}
