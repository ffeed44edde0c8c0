//! The older trees that a delivery takes bytes from, and the one that it may consume.

use std::path::Path;
use std::sync::Arc;

use super::deliver::DeliveryOptions;
use crate::disk::Space;
use crate::error::{Error, Kind, Result};
use crate::fetch::{self, Base, ExtentPlan, Fetcher, Subset};
use crate::format::record::Record;
use crate::node::destination::{self, Consumable, Published, Staging};
use crate::node::extents::ExtentSupport;
use crate::node::writer::space_needed;
use crate::runtime::Operation;
use crate::text::escaped;

/// The tree being replaced and then `--base-dir`, where they can be used.
pub async fn find(
    op: &Operation,
    record: &Arc<Record>,
    old: Option<Published>,
    named: Option<Published>,
) -> Vec<Base> {
    let record = record.clone();
    let find = move || {
        let is_named = |old: &Published| {
            named
                .as_ref()
                .is_some_and(|named| old.dir.canonicalize().is_ok_and(|dir| dir == named.dir))
        };
        let old = old.filter(|old| !is_named(old));
        old.into_iter().chain(named).map(|tree| Base::of(tree, &record)).collect()
    };
    op.cpu().run(find).await
}

/// The tree at `--base-dir`, with a warning if there is none.
pub async fn named(op: &Operation, delivery: &DeliveryOptions) -> Option<Published> {
    let dir = delivery.base_dir.clone()?;
    let read = move || {
        destination::published(&dir).or_else(|| {
            let dir = escaped(dir.display());
            tracing::warn!("not using --base-dir {dir}: onggi did not publish it there");
            None
        })
    };
    op.cpu().run(read).await
}

/// The most room that consuming the base could spare.
pub async fn consumable_space(op: &Operation, delivery: &DeliveryOptions) -> Space {
    let Some(dir) = delivery.base_dir.clone().filter(|_| delivery.consume_base) else {
        return Space::default();
    };
    let measure =
        move || destination::published(&dir).map(|it| space_needed(&it.record.manifest).bytes);
    Space { bytes: op.cpu().run(measure).await.unwrap_or(0), inodes: 0 }
}

/// How one delivery uses older trees.
pub struct Reuse {
    pub bases: Vec<Base>,
    pub extents: ExtentPlan,
    /// The last of the bases, until it has been taken.
    consumable: Option<Consumable>,
}

impl Reuse {
    /// `part` is the record of the tree that `staging` is for.
    pub async fn plan(
        op: &Operation,
        staging: &Staging,
        part: &Arc<Record>,
        delivery: &DeliveryOptions,
    ) -> Self {
        // Before its receipt is read, so that the tree cannot be replaced afterwards.
        let claim = match delivery.base_dir.as_ref().filter(|_| delivery.consume_base) {
            Some(dir) => Some(staging.claim_base(dir).await),
            None => None,
        };
        let named = named(op, delivery).await;
        let claim = claim.zip(named.as_ref());
        let consumable =
            claim.and_then(|(claim, tree)| claim.map_err(|it| stays(&tree.dir, &it)).ok());
        let bases = find(op, part, staging.old().cloned(), named).await;
        let extents = plan_extents(op, staging, part, &bases, consumable.is_some()).await;
        Self { bases, extents, consumable }
    }

    /// Takes the base away if it can be, and returns whether it has gone. All that can
    /// refuse the delivery is asked first, since a failure from here on loses the old tree.
    pub async fn consume(
        &mut self,
        fetcher: &Fetcher,
        staging: &Staging,
        record: &Arc<Record>,
        subset: &Subset,
        shares_disk_with_cache: bool,
    ) -> Result<bool> {
        let check_room = async |saved| match staging.check_room(saved).await {
            Err(error) if error.kind == Kind::NoSpace && shares_disk_with_cache => {
                let cached = fetcher.maintain_cache(|it| it.reclaimable()).await;
                staging.check_room(saved + cached.unwrap_or_default()).await
            }
            checked => checked,
        };
        check_room(self.spared()).await?;
        let Some(consumable) = self.consumable.take() else { return Ok(false) };
        let plans: Vec<_> = self.bases.iter().map(|base| base.plan.clone()).collect();
        fetch::subset_fetch_bytes(fetcher, record, subset, &plans).await?;

        let base = self.bases.last_mut().expect("it is the one that was claimed");
        match staging.take_base(consumable).await? {
            Ok(dir) => {
                base.consume_at(dir);
                Ok(true)
            }
            Err(reason) => {
                stays(&base.tree.dir, &reason);
                let part = fetch::narrowed(fetcher, record, Some(subset)).await;
                self.extents = plan_extents(fetcher.op(), staging, &part, &self.bases, false).await;
                check_room(Space::default()).await.map(|()| false)
            }
        }
    }

    /// The room that consuming the base will spare. A clone of any other may fail, for it can be on
    /// another filesystem.
    pub fn spared(&self) -> Space {
        let bytes = if self.consumable.is_some() { self.extents.saved_bytes() } else { 0 };
        Space { bytes, inodes: 0 }
    }
}

fn stays(dir: &Path, reason: &Error) {
    tracing::warn!(
        "not consuming {}, which stays as it is: {}",
        escaped(dir.display()),
        reason.cause
    );
}

/// Clones are preferred to edits: they move blocks in any order, and out of any file.
async fn plan_extents(
    op: &Operation,
    staging: &Staging,
    part: &Arc<Record>,
    bases: &[Base],
    may_edit: bool,
) -> ExtentPlan {
    if bases.is_empty() || !staging.keeps_modes() || !ExtentPlan::may_help(part) {
        return ExtentPlan::default();
    }
    let (support, part, bases) =
        (staging.on_disk(ExtentSupport::probe).await, part.clone(), bases.to_vec());
    let plan = move || {
        let files = 0..part.manifest.files().count() as u32;
        match may_edit && !support.can_clone {
            true => ExtentPlan::edits(&part, &bases, &Vec::from_iter(files), support),
            false => ExtentPlan::clones(&bases, files, support),
        }
    };
    op.disk().run(plan).await
}
