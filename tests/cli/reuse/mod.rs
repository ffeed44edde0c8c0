//! Moving only what a node lacks, with bytes counted on the wire.

mod base;
mod cache;
mod listing;
mod peers;
mod sharing;
mod space;

use std::fs;
use std::ops::Deref;
use std::path::{Path, PathBuf};

use crate::support::{
    Outcome, Proxy, Request, S3, Sandbox, assert_same_tree, files_under, random, size_of_tree,
};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
/// The most that one frame takes on the wire, with its pack's head and the HTTP around both.
const FRAME: u64 = 260 * KIB;

/// A sandbox whose store is behind a counting proxy. Each artifact is pushed from the folder that
/// has its ref's name, and does not compress, so its size is also its size on the wire.
struct Site {
    sandbox: Sandbox,
    proxy: Proxy,
    s3: S3,
}

impl Deref for Site {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.sandbox
    }
}

impl Site {
    fn new() -> Self {
        let (sandbox, s3) = (Sandbox::new(), S3::start());
        let proxy = Proxy::to(s3.address());
        sandbox.use_store(&proxy.store());
        Self { sandbox, proxy, s3 }
    }

    /// Returns the digest.
    fn push(&self, name: &str, content: &[u8]) -> String {
        self.write(format!("{name}/model.bin"), content);
        self.run(&format!("push --ref {name} {name}")).digest()
    }

    /// Pushes `model` as `count` files that were each pushed before, which makes many streams of
    /// few bytes. Returns its size.
    fn push_in_parts(&self, count: u64, each: u64) -> u64 {
        for part in 0..count {
            let content = random(part, each as usize);
            self.write(format!("model/{part}.bin"), &content);
            self.push("part", &content);
        }
        self.run("push --ref model model").ok();
        self.proxy.reset();
        count * each
    }

    /// Pulls `name` into `out`, checks it and removes it. The proxy is left with this run's counts.
    #[track_caller]
    fn pull(&self, name: &str, flags: &str) -> Outcome {
        self.proxy.reset();
        let pulled = self.run(&format!("pull --json --no-sync {flags} {name} out")).ok();
        self.assert_holds("out", name);
        fs::remove_dir_all(self.path("out")).unwrap();
        pulled
    }

    #[track_caller]
    fn assert_holds(&self, dest: &str, name: &str) {
        assert_same_tree(&self.path(name), &self.path(dest));
    }

    /// Bytes of packs that the store has sent.
    fn payload(&self) -> u64 {
        self.proxy.bytes_down(Request::is_pack_read)
    }

    fn frames_in(&self, cache: &str) -> Vec<PathBuf> {
        let mut files = files_under(&self.path(cache).join("v1/streams"));
        files.retain(|path| !path.file_name().unwrap().to_string_lossy().starts_with('.'));
        files
    }

    fn size_of(&self, folder: &str) -> u64 {
        size_of_tree(&self.path(folder))
    }
}

fn model(seed: u64, size: u64) -> Vec<u8> {
    random(seed, size as usize)
}

/// `base` with a longer header and an edit in the middle, as another build of the same weights.
fn variant_of(base: &[u8]) -> Vec<u8> {
    let (front, back) = base.split_at(base.len() / 2);
    [&model(98, 5001), front, &model(99, 3000), &back[1000..]].concat()
}

/// Changes one byte, and neither the size nor the time.
fn flip_a_byte(path: &Path) {
    let time = fs::metadata(path).unwrap().modified().unwrap();
    let mut bytes = fs::read(path).unwrap();
    let at = bytes.len() / 3;
    bytes[at] ^= 1;
    fs::write(path, bytes).unwrap();
    fs::File::open(path).unwrap().set_modified(time).unwrap();
}

#[track_caller]
fn assert_within(bytes: u64, range: std::ops::RangeInclusive<u64>) {
    assert!(range.contains(&bytes), "{bytes} bytes, not {range:?}");
}
