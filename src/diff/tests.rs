//! Plans checked against the bytes themselves, for trees pushed by the real code.

use std::collections::BTreeMap;
use std::sync::Arc;

use rand::rngs::StdRng;
use rand::{Rng, RngExt, SeedableRng};

use super::*;
use crate::backend::{Location, StoreConfig};
use crate::ops::push;
use crate::runtime::Operation;
use crate::store::StoreHandle;

type Files = BTreeMap<String, Vec<u8>>;

async fn new_store(dir: &tempfile::TempDir) -> (Operation, StoreHandle) {
    (Operation::seeded(1), StoreHandle::new(StoreConfig::new(Location::Folder(dir.path().into()))))
}

async fn pushed((op, store): &(Operation, StoreHandle), files: &Files) -> Arc<Record> {
    let dir = tempfile::tempdir().unwrap();
    for (path, bytes) in files {
        std::fs::write(dir.path().join(path), bytes).unwrap();
    }
    let pushed = push::push(op, store, dir.path(), &Default::default()).await.unwrap();
    store.open(op).await.unwrap().record(pushed.manifest).await.unwrap().record
}

fn noise(rng: &mut StdRng, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    rng.fill_bytes(&mut bytes);
    bytes
}

fn edit(rng: &mut StdRng, files: &mut Files) {
    let pick =
        |rng: &mut StdRng| files.keys().nth(rng.random_range(0..files.len())).unwrap().clone();
    let part = |rng: &mut StdRng, len: usize| {
        let start = rng.random_range(0..=len);
        start..rng.random_range(start..=len)
    };
    let (name, other) = (pick(rng), pick(rng));
    let borrowed = files[&other][part(rng, files[&other].len())].to_vec();
    let bytes = files.get_mut(&name).unwrap();
    let range = part(rng, bytes.len());
    let at = range.start;
    match rng.random_range(0..8) {
        0 => drop(bytes.splice(at..at, noise(rng, 33))),
        1 => rng.fill_bytes(&mut bytes[at..range.end.min(at + 5000)]),
        2 => drop(bytes.drain(range)),
        3 => bytes.rotate_left(at),
        4 => drop(bytes.splice(at..at, borrowed)),
        5 => drop(bytes.splice(at..at, vec![0; 40_000])),
        6 => drop(files.remove(&name).map(|bytes| files.insert(format!("{name}r"), bytes))),
        _ => drop(files.insert(format!("{name}c"), borrowed)),
    }
}

#[tokio::test]
async fn the_base_and_the_new_ranges_rebuild_the_target() {
    let dir = tempfile::tempdir().unwrap();
    let store = new_store(&dir).await;
    let (mut reused, mut total) = (0, 0);
    for seed in 0..40 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let mut base: Files = (0..3).map(|n| (n.to_string(), noise(rng, 70_000 * n))).collect();
        (0..2).for_each(|_| edit(rng, &mut base));
        let mut target = base.clone();
        (0..rng.random_range(1..6)).for_each(|_| edit(rng, &mut target));
        let plans = plan(&*pushed(&store, &base).await, &*pushed(&store, &target).await);

        let old: Vec<_> = base.iter().collect();
        assert_eq!(plans.iter().len(), target.len());
        for ((path, wanted), plan) in target.iter().zip(plans.iter()) {
            let mut rebuilt = Vec::<u8>::new();
            for run in &plan.runs {
                assert_eq!(run.offset, rebuilt.len() as u64, "seed {seed}");
                let (from, offset) = run.source.map_or((wanted, run.offset), |place| {
                    reused += run.len;
                    (old[place.file as usize].1, place.offset)
                });
                rebuilt.extend(&from[offset as usize..][..run.len as usize]);
                total += run.len;
            }
            assert!(rebuilt == *wanted, "seed {seed}, {path}");
            let could_merge =
                |pair: &[Run]| pair[0].source.map(|p| p.ahead(pair[0].len)) == pair[1].source;
            assert!(!plan.runs.windows(2).any(could_merge), "seed {seed}");
            if base.contains_key(path) {
                assert_eq!(old[plan.base.unwrap() as usize].0, path, "seed {seed}");
            }
        }
    }
    assert!(reused > total * 3 / 4, "only {reused} of {total} bytes were found in the base");
}

#[tokio::test]
async fn an_edit_in_place_of_a_renamed_file_is_one_small_change() {
    let dir = tempfile::tempdir().unwrap();
    let store = new_store(&dir).await;
    let mut bytes = noise(&mut StdRng::seed_from_u64(0), 300_000);
    let base =
        pushed(&store, &Files::from([("a".into(), vec![1]), ("old".into(), bytes.clone())])).await;
    bytes[150_000] ^= 1;
    let target = pushed(&store, &Files::from([("new".into(), bytes)])).await;

    let plan = plan(&base, &target).file(0);
    assert_eq!(plan.base, Some(1));
    let [changed] = &plan.changed()[..] else { panic!("{plan:?}") };
    assert!(changed.contains(&150_000) && changed.end - changed.start <= 32 << 10);
    let changes = path_changes(&base, &target);
    assert_eq!(
        (changes.added, changes.removed),
        (vec!["new".into()], vec!["a".into(), "old".into()])
    );
}
