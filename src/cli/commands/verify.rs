use std::path::PathBuf;

use clap::Args;
use serde::Serialize;

use crate::cli::invocation::Invocation;
use crate::cli::keys::TrustArgs;
use crate::cli::output::Output;
use crate::cli::selection::{CandidateArgs, describe};
use crate::digest::Digest;
use crate::error::{Error, Result};
use crate::fetch::{Include, Sources};
use crate::names::{Candidate, RefName};
use crate::ops::verify::{Verification, verify_all, verify_folder, verify_stored};
use crate::text::{counted, escaped, size};
use crate::tree::Differences;

/// Read artifacts back from the store, or check a folder against one
#[derive(Args)]
#[command(after_help = "\
Examples:
  onggi verify llama/rngd/b4-s256
  onggi verify --trust release.pub 'prod/*'
  onggi verify llama/rngd/b4-s256 --dir /models/ready")]
pub struct Verify {
    /// Check this folder, and not the store
    #[arg(long)]
    dir: Option<PathBuf>,
    #[command(flatten)]
    include: Include,
    #[command(flatten)]
    trust: TrustArgs,
    #[command(flatten)]
    candidates: CandidateArgs,
}

/// One of several artifacts.
#[derive(Serialize)]
struct Checked {
    manifest: Digest,
    refs: Vec<RefName>,
    verified: bool,
    damaged: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error_kind: Option<&'static str>,
}

impl Verify {
    pub async fn run(self, invocation: &Invocation) -> Result<()> {
        let Invocation { op, output, .. } = invocation;
        output.set("verified", &false);
        let (include, candidates) = (&self.include, self.candidates.read(op).await?);
        let sources = Sources { trust: self.trust.keys(op).await?, ..invocation.store()?.into() };
        if !include.is_everything() {
            output.set("include", &include.patterns());
        }
        let on_resolved = |digest| output.set("manifest", &digest);
        let verification = match (&candidates[..], &self.dir) {
            ([Candidate::Named(artifact)], Some(dir)) => {
                verify_folder(op, &sources, artifact, include, dir, on_resolved).await?
            }
            ([Candidate::Named(artifact)], None) => {
                verify_stored(op, &sources, artifact, include, on_resolved).await?
            }
            (_, Some(_)) => {
                return Err(Error::invalid("a folder is checked against one artifact")
                    .hint("name one ref or digest; `onggi inspect --dir` says which it holds"));
            }
            (_, None) => return run_many(invocation, &sources, &candidates, include).await,
        };
        output.record(&verification.differences);
        show_differences(output, &verification.differences);
        let digest = verification.subset.artifact().to_string();
        conclude(output, &digest, verification)?;
        output.set("verified", &true);
        Ok(())
    }
}

async fn run_many(
    invocation: &Invocation,
    sources: &Sources,
    candidates: &[Candidate],
    include: &Include,
) -> Result<()> {
    let Invocation { op, output, .. } = invocation;
    let (mut checked, mut faults) = (Vec::new(), Vec::new());
    let each = |manifest, refs: Vec<RefName>, outcome: Result<Verification>| {
        let name = describe(manifest, &refs);
        let damaged = outcome.as_ref().map(|it| it.differences.damaged.clone()).unwrap_or_default();
        let fault = outcome.and_then(|it| conclude(output, &name, it)).err();
        if let Some(fault) = &fault {
            output.print(format!("failed: {name}: {}", escaped(&fault.cause)));
            damaged.iter().for_each(|path| output.print(format!("  damaged: {}", escaped(path))));
            faults.push(fault.clone().about(name));
        }
        let (error, error_kind) = fault.map(|it| (it.to_string(), it.kind.name())).unzip();
        checked.push(Checked {
            manifest,
            refs,
            verified: error.is_none(),
            damaged,
            error,
            error_kind,
        });
    };
    let outcome = verify_all(op, sources, candidates, include, each).await;
    output.set("artifacts", &checked);
    outcome?;
    if let Some(first) = faults.first() {
        let all = counted(checked.len(), "artifact");
        return Err(first.clone().about(format!("{} of {all} failed", faults.len())));
    }
    output.set("verified", &true);
    Ok(())
}

fn show_differences(output: &Output, Differences { damaged, missing, extra }: &Differences) {
    for (what, paths) in [("damaged", damaged), ("missing", missing), ("extra", extra)] {
        paths.iter().for_each(|path| output.print(format!("{what}: {}", escaped(path))));
    }
}

fn conclude(
    output: &Output,
    name: &str,
    Verification { subset, fault, .. }: Verification,
) -> Result<()> {
    fault.map_or(Ok(()), Err)?;
    let manifest = subset.manifest();
    let (files, bytes) = (counted(manifest.files().len(), "file"), size(manifest.logical_bytes()));
    let part = if subset.is_whole() { "" } else { "part of " };
    output.print(format!("verified {files} ({bytes}) of {part}{name}"));
    Ok(())
}
