//! `du`: what refs take up in the store. It reads records and the heads of packs, and no payload.

mod pack_share;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use serde::Serialize;

use self::pack_share::{PackCost, PackUsers};
use super::gc::RecordSummary;
use crate::digest::Digest;
use crate::error::{Error, Result};
use crate::format::keys::{self, Key, RecordKey, SignatureKey};
use crate::format::pack::PackRef;
use crate::names::{Pattern, RefName};
use crate::runtime::Operation;
use crate::store::{Store, StoreHandle};

/// A decoded record is far larger than its summary.
const RECORD_BYTES_AT_ONCE: u64 = 8 << 20;

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Sizes {
    /// Of the files.
    pub logical_bytes: u64,
    /// What is needed in the store.
    pub stored_bytes: u64,
    /// The part of that which no other ref needs.
    pub exclusive_bytes: u64,
}

#[derive(Clone, Debug, Serialize)]
pub struct StoreUsage {
    /// Of the refs together. Stored bytes that they share count once.
    #[serde(flatten)]
    pub total: Sizes,
    /// What gc would free if they were removed. It leaves packs that are mostly in use as they are.
    pub freeable_bytes: u64,
    pub refs: Vec<RefUsage>,
    /// If there are no refs, the pattern that was probably meant.
    #[serde(skip)]
    pub meant: Option<Pattern>,
}

#[derive(Clone, Debug, Serialize)]
pub struct RefUsage {
    pub name: RefName,
    pub manifest: Digest,
    #[serde(flatten)]
    pub sizes: Sizes,
}

pub async fn usage(op: &Operation, store: &StoreHandle, pattern: &Pattern) -> Result<StoreUsage> {
    let store = &store.open(op).await?;
    let mut usage = measure(store, |name| pattern.matches(name)).await?;
    if let Some(name) = pattern.as_name().filter(|_| usage.refs.is_empty()) {
        usage.meant = store.pattern_meant(&name).await;
    }
    Ok(usage)
}

/// Only what refs name now counts, since gc keeps earlier versions for a time only.
pub async fn measure(
    store: &Arc<Store>,
    is_chosen: impl Fn(&RefName) -> bool,
) -> Result<StoreUsage> {
    let (chosen, others): (Vec<_>, Vec<_>) = store
        .find_refs(&Pattern::everything())
        .await?
        .into_iter()
        .partition(|(name, _)| is_chosen(name));
    let mut ref_counts = BTreeMap::<Digest, usize>::new();
    for (_, digest) in chosen.iter().chain(&others) {
        *ref_counts.entry(*digest).or_default() += 1;
    }
    let wanted: &BTreeSet<Digest> = &chosen.iter().map(|(_, digest)| *digest).collect();
    let staying: &BTreeSet<Digest> = &others.iter().map(|(_, digest)| *digest).collect();

    let (mut total, mut artifacts) = (Sizes::default(), BTreeMap::<Digest, Sizes>::new());
    let mut packs = BTreeMap::<PackRef, PackUsers>::new();
    let all = if wanted.is_empty() { Vec::new() } else { ref_counts.keys().copied().collect() };
    for (digest, summary, record_bytes) in summaries(store, all).await? {
        for (pack, used) in summary.packs {
            packs.entry(pack).or_default().push((digest, used));
        }
        if wanted.contains(&digest) {
            let logical_bytes = summary.logical_bytes;
            let (stored_bytes, exclusive_bytes) = (record_bytes, record_bytes);
            artifacts.insert(digest, Sizes { logical_bytes, stored_bytes, exclusive_bytes });
            total.stored_bytes += record_bytes;
            total.exclusive_bytes += if staying.contains(&digest) { 0 } else { record_bytes };
        }
    }
    let mut freeable_bytes = total.exclusive_bytes;

    packs.retain(|_, users| users.iter().any(|(digest, _)| wanted.contains(digest)));
    let weigh = |(pack, users): (PackRef, PackUsers)| async move {
        let head = match store.head(&pack).await {
            Err(error) if error.is_damage() => None,
            head => Some(head?),
        };
        let (wanted, staying) = (wanted.clone(), staying.clone());
        let share = move || PackCost::new(&pack, head, &users).share(&users, &wanted, &staying);
        Ok::<_, Error>(store.op().cpu().run(share).await)
    };
    let mut shares = stream::iter(packs).map(weigh).buffered(store.op().limits().connections);
    while let Some(share) = shares.try_next().await? {
        total.stored_bytes += share.stored_bytes;
        total.exclusive_bytes += share.exclusive_bytes;
        freeable_bytes += share.freeable_bytes;
        for (digest, stored_bytes, exclusive_bytes) in share.artifacts {
            let sizes = artifacts.entry(digest).or_default();
            sizes.stored_bytes += stored_bytes;
            sizes.exclusive_bytes += exclusive_bytes;
        }
    }

    let mut refs = Vec::new();
    for (name, manifest) in chosen {
        let mut sizes = artifacts.get(&manifest).copied().unwrap_or_default();
        if ref_counts[&manifest] > 1 {
            sizes.exclusive_bytes = 0;
        }
        total.logical_bytes += sizes.logical_bytes;
        refs.push(RefUsage { name, manifest, sizes });
    }
    Ok(StoreUsage { total, freeable_bytes, refs, meant: None })
}

/// Each artifact that can be read, with the size of its record and its signatures.
async fn summaries(
    store: &Arc<Store>,
    digests: Vec<Digest>,
) -> Result<Vec<(Digest, RecordSummary, u64)>> {
    let (mut records, mut signatures) = (BTreeMap::new(), BTreeMap::<Digest, u64>::new());
    for object in store.client().list(keys::RECORDS).await? {
        if let Some(key) = SignatureKey::parse(&object.key) {
            *signatures.entry(key.digest).or_default() += object.size;
        }
        records.extend(RecordKey::parse(&object.key).map(|key| (key, object.size)));
    }
    store.expect_lookups(digests.len()).await?;
    let (records, signatures) = (&records, &signatures);
    let read = |digest: Digest| async move {
        match store.record(digest).await {
            Ok(stored) => {
                let sizes = records.get(&stored.key).into_iter().chain(signatures.get(&digest));
                Ok(Some((digest, RecordSummary::of(&stored.record), sizes.sum())))
            }
            Err(error) if error.is_damage() => {
                tracing::warn!("not counting {}: {error}", digest.short());
                Ok(None)
            }
            Err(error) => Err(error),
        }
    };
    let at_once = store.at_once(RECORD_BYTES_AT_ONCE, records.values().copied());
    let read: Vec<_> = stream::iter(digests).map(read).buffered(at_once).try_collect().await?;
    Ok(read.into_iter().flatten().collect())
}
