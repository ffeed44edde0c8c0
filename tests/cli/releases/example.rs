//! examples/releases, run as it is.

use std::path::Path;
use std::process::Command;

use super::*;

#[test]
fn a_build_matrix_goes_from_staging_to_a_rollback() {
    let sandbox = Sandbox::new();
    write_keys(&sandbox, "release");
    let binaries = Path::new(env!("CARGO_BIN_EXE_onggi")).parent().unwrap();
    let mut script = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/releases/run"));
    script.args(["release.key", "release.pub"]).current_dir(sandbox.root()).env_clear();
    script.env("PATH", format!("{}:/usr/bin:/bin", binaries.display()));
    let output = script.env("TMPDIR", sandbox.mkdir("tmp", 0o755)).output().unwrap();
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{said}");
    assert!(said.contains("the node runs release 2 for batch 4 again"), "{said}");
    assert_eq!(sandbox.names_in("tmp"), [""; 0]);
}
