//! The node agent: the CSI driver that mounts shared trees into pods, the cache's owner and the peer.
//!
//! docs/internals/node-agent.md follows a mount through these modules.

mod admission;
mod attributes;
mod choice;
mod csi;
mod event;
mod inventory;
mod metrics;
mod publish;
mod serve;
mod sets;
mod socket;
mod trees;
mod volumes;
mod warm;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

pub use self::inventory::{Inventory, read_inventory};
pub use self::serve::{AgentOptions, serve};
pub use self::trees::{TreeSpec, TreeState};

use self::admission::Admission;
use self::metrics::AgentMetrics;
use self::publish::PendingMounts;
use self::sets::Sets;
use self::trees::SharedTrees;
use self::volumes::Volumes;
use self::warm::WarmTrees;
use crate::fetch::Sources;
use crate::kubernetes::access::Access;
use crate::runtime::Runtime;

struct Agent {
    runtime: Runtime,
    node_name: String,
    kubelet_dir: PathBuf,
    client: kube::Client,
    sources: Sources,
    access: Access,
    admission: Arc<Admission>,
    trees: Arc<SharedTrees>,
    volumes: Volumes,
    pending: PendingMounts,
    sets: Arc<Sets>,
    warm: WarmTrees,
    metrics: AgentMetrics,
    /// The kubelet has accepted the driver.
    is_registered: AtomicBool,
}

impl Agent {
    async fn on_disk<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> T {
        let agent = self.clone();
        self.runtime.disk().run(move || work(&agent)).await
    }
}
