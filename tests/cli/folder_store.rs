//! Who can read and write a store in a folder.

use crate::support::{Node, Sandbox, assert_same_tree, random, snapshot};

#[test]
fn a_stores_modes_follow_the_umask() {
    for umask in [0o002, 0o077] {
        let sandbox = Sandbox::new();
        sandbox.write("src/model.bin", random(1, 10_000));
        sandbox.command("push --store new/store --ref model src").umask(umask).run().ok();
        for (path, node) in snapshot(&sandbox.path("new")) {
            match node {
                Node::Folder { mode } => assert_eq!(mode, 0o777 & !umask, "{path:?}"),
                Node::File { mode, .. } => assert_eq!(mode, 0o666 & !umask, "{path:?}"),
                Node::Link(_) => panic!("{path:?} is a link"),
            }
        }
    }
}

#[test]
#[ignore = "needs root"]
fn someone_who_cannot_write_a_store_can_pull_but_not_push() {
    let sandbox = Sandbox::new();
    sandbox.write("src/model.bin", random(1, 10_000));
    sandbox.run("push --ref model src").ok();
    let before = snapshot(&sandbox.path("store"));
    sandbox.mkdir("theirs", 0o777);
    sandbox.command("pull model theirs/out").user(1234).run().ok();
    assert_same_tree(&sandbox.path("src"), &sandbox.path("theirs/out"));
    let push = sandbox.command("push --json --ref other src").user(1234);
    push.run().fails("denied").says("permission denied");
    assert_eq!(snapshot(&sandbox.path("store")), before);
}
