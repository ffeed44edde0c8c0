use std::fs::File;

use super::reader::PIECE;
use super::*;

fn backend(root: PathBuf) -> FolderBackend {
    FolderBackend::new(root, &Runtime::seeded(1))
}

#[tokio::test]
async fn reading_an_absent_store_creates_nothing() {
    let parent = tempfile::tempdir().unwrap();
    let store = backend(parent.path().join("store"));
    assert!(store.get("packs/a", None).await.unwrap().is_none());
    assert!(store.list("packs/", None).await.unwrap().objects.is_empty());
    store.delete("packs/a").await.unwrap();
    store.sweep(store.now().await.unwrap()).await.unwrap();
    assert_eq!(fs::read_dir(&parent).unwrap().count(), 0);
}

#[tokio::test]
async fn only_files_make_a_folder_taken() {
    let root = tempfile::tempdir().unwrap();
    let store = backend(root.path().into());
    store.put("leases/a", Body::default()).await.unwrap();
    store.delete("leases/a").await.unwrap();
    fs::create_dir(root.path().join("lost+found")).unwrap();
    fs::write(root.path().join(UNFINISHED).join("put-left"), "").unwrap();
    assert!(store.is_empty().await.unwrap());
    fs::write(root.path().join("leases/Notes.txt"), "").unwrap();
    assert!(!store.is_empty().await.unwrap());
}

#[tokio::test]
async fn what_is_not_ours_is_neither_listed_nor_read() {
    let root = tempfile::tempdir().unwrap();
    let (store, packs) = (backend(root.path().into()), root.path().join("packs"));
    store.put("packs/ours", Body::default()).await.unwrap();
    for name in [".nfs0001", "Thumbs.db", "a copy"] {
        fs::write(packs.join(name), "").unwrap();
    }
    fs::create_dir(packs.join("folder")).unwrap();
    std::os::unix::fs::symlink("nowhere", packs.join("link")).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, packs.join("pipe"), 0o644.into()).unwrap();
    let listed = store.list("packs/", None).await.unwrap().objects;
    assert_eq!(listed.iter().map(|object| &object.key).collect::<Vec<_>>(), ["packs/ours"]);
    for key in ["packs/folder", "packs/link", "packs/pipe"] {
        assert!(store.get(key, None).await.unwrap().is_none(), "{key}");
    }
}

#[tokio::test]
async fn a_file_restored_with_its_times_has_only_just_arrived() {
    let root = tempfile::tempdir().unwrap();
    let store = backend(root.path().into());
    store.put("packs/a", Body::default()).await.unwrap();
    let Object { modified: written, is_copy, .. } = store.stat("packs/a").await.unwrap().unwrap();
    assert_eq!(is_copy, Some(false));
    let long_ago = written - Duration::from_secs(86_400);
    File::open(root.path().join("packs/a")).unwrap().set_modified(long_ago).unwrap();
    let listed = &store.list("packs/", None).await.unwrap().objects[0];
    assert_eq!(listed.modified, long_ago);
    assert!(listed.arrived >= written && listed.is_copy == Some(true));
}

#[tokio::test]
async fn a_sweep_takes_only_our_old_unfinished_files() {
    let root = tempfile::tempdir().unwrap();
    let (store, unfinished) = (backend(root.path().into()), root.path().join(UNFINISHED));
    store.put("packs/a", Body::default()).await.unwrap();
    let (now, hour) = (store.now().await.unwrap(), Duration::from_secs(3600));
    for (name, modified) in [("put-old", now - 2 * hour), ("put-new", now), ("x", now - 2 * hour)] {
        File::create(unfinished.join(name)).unwrap().set_modified(modified).unwrap();
    }
    store.sweep(now - hour).await.unwrap();
    let mut left = names(&unfinished, "").unwrap();
    left.sort();
    assert_eq!(left, ["put-new", "x"]);
}

#[tokio::test]
async fn files_get_the_modes_of_any_new_file_and_are_read_in_pieces() {
    let root = tempfile::tempdir().unwrap();
    let store = backend(root.path().into());
    store.put("packs/a", vec![0; 2 * PIECE as usize + 1].into()).await.unwrap();
    let ordinary = File::create(root.path().join("ordinary")).unwrap().metadata().unwrap();
    assert_eq!(fs::metadata(root.path().join("packs/a")).unwrap().mode(), ordinary.mode());
    let body = store.get("packs/a", None).await.unwrap().unwrap().body;
    let pieces: Vec<_> = body.map(|piece| piece.unwrap().len() as u64).collect().await;
    assert_eq!(pieces, [PIECE, PIECE, 1]);
}
