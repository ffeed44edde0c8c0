//! The state that an earlier release left on a node. A fixture is never written again: a new format
//! gets a new one beside it.

use std::fs;
use std::process::Command;

use super::kubelet::{KUBELET_DIR, Publish};
use super::node::{on_node, publish};
use crate::support::files_under;

const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/agent-v1");

#[test]
#[ignore = "needs root"]
fn volumes_of_format_1_come_back_with_no_store_and_no_cache() {
    on_node(|node| {
        node.write("a/model.bin", "weights\n");
        node.write("a/conf/name.txt", "a\n");
        node.link("a/link", "conf/name.txt");
        let copied = Command::new("cp").arg("-r").arg(FIXTURE).arg(node.path("state")).status();
        assert!(copied.unwrap().success());
        for pod in ["whole", "part"] {
            fs::create_dir_all(format!("{KUBELET_DIR}/pods/{pod}")).unwrap();
        }
        node.proxy.go_down();
        node.flags += " --trust state/signer.pub";
        node.start();

        publish(Publish::new("whole", "prod/a"));
        node.assert_has("whole", "a");
        let part = publish(Publish::new("part", "prod/a").with("include", "conf/"));
        assert_eq!(files_under(&part), [part.join("conf/name.txt")]);
        publish(Publish::new("new", &node.run("digest a").digest()));
        node.assert_has("new", "a");
    });
}
