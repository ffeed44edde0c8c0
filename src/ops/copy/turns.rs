//! Keeping the order in which refs moved, while many artifacts are copied at once and most are not
//! written at all. Only commits wait for their turn; packs are sent ahead.

use std::collections::BTreeMap;
use std::time::SystemTime;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared, join_all};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::ops::refs::{Recency, in_waves};

type Gate = Shared<BoxFuture<'static, ()>>;

/// One artifact's place in the order.
pub struct Turn {
    recency: Recency,
    is_newest: bool,
    earlier_waves: Gate,
    distinct_stamp: Gate,
    _ended: oneshot::Sender<()>,
}

/// When an artifact's refs last moved in the target.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stamp {
    At(SystemTime),
    ThisRun,
}

/// The stamps of the artifacts that have had their turn. Within a profile they never fall.
#[derive(Default)]
pub struct Stamps(Mutex<BTreeMap<Recency, Stamp>>);

/// The items in the order in which they must be started, since each waits for some before it.
pub fn in_turns<T>(items: Vec<(Recency, T)>) -> Vec<(Turn, T)> {
    let items = items.into_iter().map(|(recency, item)| (recency.clone(), (recency, item)));
    let (mut turns, mut endings) = (Vec::new(), Vec::<oneshot::Receiver<()>>::new());
    for wave in in_waves(items.collect()) {
        let earlier_waves = join_all(std::mem::take(&mut endings)).map(drop).boxed().shared();
        let (distinct_stamp, is_newest) = (wave.pause().shared(), wave.follows_rivals);
        for (recency, item) in wave.items {
            let (_ended, ending) = oneshot::channel();
            let (earlier_waves, distinct_stamp) = (earlier_waves.clone(), distinct_stamp.clone());
            turns.push((Turn { recency, is_newest, earlier_waves, distinct_stamp, _ended }, item));
            endings.push(ending);
        }
    }
    turns
}

impl Turn {
    /// Waits for the turn, and says whether refs that moved at this time may stay as they are: no
    /// older build of the profile has moved later, or, for the newest, as late.
    pub async fn is_in_order(&self, moved: SystemTime, stamps: &Stamps) -> bool {
        self.earlier_waves.clone().await;
        let (stamps, own) = (stamps.0.lock(), Stamp::At(moved));
        let before = stamps.range(..&self.recency).next_back();
        before
            .filter(|(other, _)| other.is_rival_of(&self.recency))
            .is_none_or(|(_, &stamp)| stamp < own || stamp == own && !self.is_newest)
    }

    pub async fn wait_to_write(&self) {
        self.earlier_waves.clone().await;
        self.distinct_stamp.clone().await;
    }

    /// Lets the next wave begin. An artifact that was not copied has no stamp.
    pub async fn end(self, stamp: Option<Stamp>, stamps: &Stamps) {
        // A failure comes early, and must not let a later wave pass an earlier one.
        self.earlier_waves.await;
        if let Some(stamp) = stamp {
            let mut stamps = stamps.0.lock();
            let latest = stamps.entry(self.recency).or_insert(stamp);
            *latest = stamp.max(*latest);
        }
    }
}
