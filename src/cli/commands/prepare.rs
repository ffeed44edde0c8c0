use std::path::PathBuf;

use clap::{ArgGroup, Args};

use crate::cli::delivery::{Access, DeliveryArgs};
use crate::cli::invocation::Invocation;
use crate::cli::selection::{SelectionArgs, choose};
use crate::error::Result;
use crate::names::Candidate;
use crate::prepare::plan;
use crate::text::size;

/// Choose the build that matches a request, and put it into a folder
#[derive(Args)]
#[command(group = ArgGroup::new("goal").args(["dir", "plan_only"]).required(true).multiple(true))]
#[command(after_help = "\
Examples:
  onggi prepare --request request.yaml --dir /models/ready 'llama/*'
  onggi prepare --request request.yaml --set firmware=2026.5.0 --plan-only 'llama/*'")]
pub struct Prepare {
    /// The profile that this node needs, as JSON or YAML; - reads standard input
    #[arg(long, value_name = "FILE")]
    request: PathBuf,
    /// The folder to make
    #[arg(long, value_name = "DEST")]
    dir: Option<PathBuf>,
    /// Only say what would be chosen and fetched; write nothing
    #[arg(long)]
    plan_only: bool,
    /// Refs, digests, or patterns in which * matches any text
    #[arg(required = true, value_name = "CANDIDATE")]
    candidates: Vec<Candidate>,
    #[command(flatten)]
    selection: SelectionArgs,
    #[command(flatten)]
    delivery: DeliveryArgs,
}

impl Prepare {
    pub async fn run(self, invocation: &Invocation) -> Result<()> {
        let report = &invocation.report;
        report.set("ready", &false);
        let request = self.selection.request(invocation, &self.request).await?;
        let access = if self.plan_only { Access::ReadOnly } else { Access::Full };
        self.dir.iter().try_for_each(|dest| self.delivery.precheck(invocation, dest))?;
        let sources = self.delivery.sources.open(invocation, &self.candidates, access)?;
        let digest = choose(invocation, &sources, &request, &self.candidates).await?;
        match self.dir.as_deref() {
            Some(dest) if !self.plan_only => {
                self.delivery.deliver(invocation, &sources, digest, dest).await.map(drop)
            }
            dest => {
                let plan = plan(&sources, digest, dest, &self.delivery.delivery()).await?;
                report.set("plan", &plan);
                let (fetched, needed) = (size(plan.fetch_bytes), size(plan.disk_bytes));
                report.sum_up(format!("plan: would fetch {fetched} and need {needed} of disk"));
                Ok(())
            }
        }
    }
}
