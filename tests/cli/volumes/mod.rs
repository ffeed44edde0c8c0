//! Deliveries on the filesystems and under the limits that nodes really have.

mod filesystems;
mod limits;
mod outage;
mod small_disks;

use crate::support::{Command, Sandbox, random};

const MIB: usize = 1 << 20;

/// Pushes `count` files of `each` bytes from the folder `name`, under that ref.
fn push_files(sandbox: &Sandbox, name: &str, seed: u64, count: u64, each: usize) {
    for n in 0..count {
        sandbox.write(format!("{name}/{n}.bin"), random(seed << 32 | n, each));
    }
    sandbox.run(&format!("push --ref {name} {name}")).ok();
}

/// Has strace make `call` fail with `errno` on this path alone.
fn failing_on(command: Command, path: &std::path::Path, call: &str, errno: &str) -> Command {
    let inject = format!("--inject={call}:error={errno}");
    command.under(&["strace", "-f", "-o", "/dev/null", "-P", path.to_str().unwrap(), &inject])
}
