//! A sandbox whose store is behind a proxy, for watching or pausing a delivery.

use std::fs;
use std::ops::Deref;

use super::{Child, Command, Gate, Proxy, Request, S3, Sandbox, assert_same_tree, random};

/// The size of `model.bin` in both variants.
pub const MODEL_BYTES: usize = 2 << 20;

pub struct Scene {
    sandbox: Sandbox,
    pub proxy: Proxy,
    pub s3: S3,
}

impl Scene {
    pub fn empty() -> Self {
        let (sandbox, s3) = (Sandbox::new(), S3::start());
        let proxy = Proxy::to(s3.address());
        sandbox.use_store(&proxy.store());
        Self { sandbox, proxy, s3 }
    }

    /// The folders `a` and `b`, pushed under those names. They share half of their model.
    pub fn with_variants() -> Self {
        let scene = Self::empty();
        for (seed, name) in [(1, "a"), (2, "b")] {
            let halves = [random(0, MODEL_BYTES / 2), random(seed, MODEL_BYTES / 2)];
            scene.write(format!("{name}/model.bin"), halves.concat());
            scene.write(format!("{name}/conf/{name}.json"), name);
            scene.run(&format!("push --ref {name} {name}")).ok();
        }
        scene.proxy.reset();
        scene
    }

    /// Starts a delivery and returns once it is waiting for its first payload.
    pub fn paused(&self, command: Command) -> (Child, Gate) {
        let gate = self.proxy.hold(Request::is_pack_read);
        let child = command.spawn();
        gate.wait();
        self.proxy.heal();
        (child, gate)
    }

    #[track_caller]
    pub fn assert_no_payload_read(&self) {
        assert_eq!(self.proxy.count(Request::is_pack_read), 0);
    }
}

impl Deref for Scene {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.sandbox
    }
}

impl Sandbox {
    #[track_caller]
    pub fn assert_same(&self, expected: &str, actual: &str) {
        assert_same_tree(&self.path(expected), &self.path(actual));
    }

    /// The sorted names in `folder`, apart from the locks and receipts that may stay there.
    #[track_caller]
    pub fn names_in(&self, folder: &str) -> Vec<String> {
        let listing = fs::read_dir(self.path(folder)).unwrap();
        let mut names: Vec<_> =
            listing.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.retain(|name| !name.ends_with(".onggi-lock") && !name.ends_with(".onggi-receipt"));
        names.sort();
        names
    }

    #[track_caller]
    pub fn metadata(&self, relative: &str) -> fs::Metadata {
        self.path(relative).symlink_metadata().unwrap()
    }

    #[track_caller]
    pub fn link(&self, relative: &str, target: &str) {
        let path = self.path(relative);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::os::unix::fs::symlink(target, path).unwrap();
    }
}
