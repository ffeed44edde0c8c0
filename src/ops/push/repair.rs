//! `push --repair`: reading packs back, and flagging the damaged ones so that nothing reuses them.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::TryStreamExt;

use crate::digest::Digest;
use crate::error::{Kind, Result};
use crate::format::keys::Key;
use crate::format::pack::PackId;
use crate::store::{PackTables, Store, damaged_frame};

/// The pack's tables, if all of it reads back intact.
pub async fn check_pack(store: &Store, pack: PackId) -> Result<Option<PackTables>> {
    let damage = match read_back(store, pack).await {
        Err(error) if matches!(error.kind, Kind::Corrupt | Kind::Archived) => error,
        outcome => return outcome.map(Some),
    };
    if store.client().stat(&pack.key()).await?.is_some() {
        match damage.kind {
            Kind::Archived => store.warn_of_archived_packs(),
            _ => tracing::warn!("{}; flagging the pack as damaged", damage.cause),
        }
        // A mark that no collector owns: it stays until the pack is gone.
        store.put_mark(BTreeSet::from([pack.key()]), |_| ()).await?;
    }
    Ok(None)
}

async fn read_back(store: &Store, pack: PackId) -> Result<PackTables> {
    let tables = store.tables(pack, None).await?;
    let mut frames = store.read_frames(pack, tables.head.frames.clone());
    while let Some((packed, stored)) = frames.try_next().await? {
        if !store.op().cpu().run(move || packed.frame.matches(&stored)).await {
            return Err(damaged_frame(pack));
        }
    }
    Ok(tables)
}

/// Checks the packs of the artifact's older records too. Unless their damage is flagged, a
/// collector could keep such a record and drop the repaired one.
pub async fn flag_damage(
    store: &Arc<Store>,
    digest: Digest,
    checked: &BTreeSet<PackId>,
) -> Result<()> {
    let marks = store.marks().await?;
    let mut packs = BTreeSet::new();
    let mut records = store.records(digest);
    while let Some(stored) = records.next().await? {
        packs.extend(stored.record.recipe.packs().map(|pack| pack.id));
    }
    packs.retain(|pack| !checked.contains(pack) && !marks.names(&pack.key()));
    store.each(packs, |pack| async move { check_pack(store, pack).await.map(drop) }).await.map(drop)
}
