use std::sync::Arc;

use clap::Args;
use serde::Serialize;

use crate::cli::delivery::store_alone;
use crate::cli::invocation::Invocation;
use crate::cli::table::Table;
use crate::diff::{FilePlan, PathChanges, Run, path_changes, plan};
use crate::error::Result;
use crate::fetch::fetch_bytes;
use crate::format::manifest::{FileEntry, Manifest};
use crate::names::Artifact;
use crate::text::{counted, shown, size};

/// Show which bytes of one artifact another already has, reading no payload
#[derive(Args)]
#[command(after_help = "\
Examples:
  onggi diff llama/rngd/b4-s256 llama/rngd/b8-s256
  onggi diff --ranges --json llama/rngd/b4-s256 llama/rngd/b8-s256")]
pub struct Diff {
    /// List every range of every file
    #[arg(long)]
    ranges: bool,
    /// The artifact that a node has
    base: Artifact,
    /// The artifact that it wants
    target: Artifact,
}

#[derive(Serialize)]
struct FileReport<'a> {
    path: &'a str,
    base: &'a str,
    size: u64,
    base_size: u64,
    changed: Vec<[u64; 2]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ranges: Option<Vec<RangeReport<'a>>>,
    #[serde(skip)]
    totals: Totals,
}

#[derive(Serialize)]
struct RangeReport<'a> {
    offset: u64,
    length: u64,
    kind: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    source_file: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    source_offset: Option<u64>,
}

#[derive(Clone, Copy, Default, Serialize)]
struct Totals {
    same: u64,
    moved: u64,
    new: u64,
}

impl Totals {
    fn add(&mut self, plan: &FilePlan) {
        for run in &plan.runs {
            match run.source {
                None => self.new += run.len,
                Some(_) if plan.is_same(run) => self.same += run.len,
                Some(_) => self.moved += run.len,
            }
        }
    }
}

impl Diff {
    pub async fn run(self, invocation: &Invocation) -> Result<()> {
        let sources = &store_alone(invocation, None)?;
        let read = |artifact| async move { sources.record(sources.resolve(artifact).await?).await };
        let (base, target) = futures::try_join!(read(&self.base), read(&self.target))?;
        let plans = Arc::new(plan(&base, &target));
        let new_stored = fetch_bytes(sources, &target, std::slice::from_ref(&plans)).await?;
        let paths = path_changes(&base, &target);
        let mut totals = Totals::default();
        plans.iter().for_each(|plan| totals.add(plan));
        let files: Vec<_> = target
            .manifest
            .files()
            .zip(&*plans)
            .map(|(file, plan)| file_report(&base.manifest, file, plan, self.ranges))
            .collect();

        let report = &invocation.report;
        report.set("schema", &"onggi.rangeplan.v1");
        report.set("base_manifest", &base.digest());
        report.set("manifest", &target.digest());
        report.set_all(&totals);
        report.set("new_stored", &new_stored);
        report.set("added", &paths.added);
        report.set("removed", &paths.removed);
        report.set("retyped", &paths.retyped);
        report.set("files", &files);
        if !invocation.global.json {
            report.print(describe(&files, &paths) + &conclusion(totals, new_stored));
        }
        Ok(())
    }
}

fn file_report<'a>(
    base: &'a Manifest,
    file: FileEntry<'a>,
    plan: &FilePlan,
    with_ranges: bool,
) -> FileReport<'a> {
    let path_of = |number: u32| base.file(number as usize).path;
    let range = |run: &Run| {
        let elsewhere = run.source.filter(|_| !plan.is_same(run));
        RangeReport {
            offset: run.offset,
            length: run.len,
            kind: run.source.map_or("new", |_| elsewhere.map_or("same", |_| "elsewhere")),
            source_file: elsewhere.map(|place| path_of(place.file)),
            source_offset: elsewhere.map(|place| place.offset),
        }
    };
    let mut totals = Totals::default();
    totals.add(plan);
    FileReport {
        path: file.path,
        base: plan.base.map_or("", path_of),
        size: file.size,
        base_size: plan.base.map_or(0, |number| base.file(number as usize).size),
        changed: plan
            .changed()
            .iter()
            .map(|range| [range.start, range.end - range.start])
            .collect(),
        ranges: with_ranges.then(|| plan.runs.iter().map(range).collect()),
        totals,
    }
}

fn describe(files: &[FileReport], paths: &PathChanges) -> String {
    let differing: Vec<_> = files
        .iter()
        .filter(|file| {
            !file.changed.is_empty() || (file.base, file.base_size) != (file.path, file.size)
        })
        .collect();
    let mut text = String::new();
    if !differing.is_empty() {
        let mut table = Table::new(["PATH", "SIZE", "SAME", "MOVED", "NEW", "BASE"]);
        for FileReport { path, base, size: bytes, totals, .. } in &differing {
            let sizes = [*bytes, totals.same, totals.moved, totals.new].map(size);
            let base = if base.is_empty() { "-" } else { base };
            table.row([path.to_string()].into_iter().chain(sizes).chain([base.to_string()]));
        }
        text = table.render();
    }
    for file in differing {
        if let Some(ranges) = &file.ranges {
            let mut table = Table::new(["OFFSET", "LENGTH", "KIND", "SOURCE"]);
            for RangeReport { offset, length, kind, source_file, source_offset } in ranges {
                let source = source_file
                    .zip(*source_offset)
                    .map(|(file, offset)| format!("{file} at {offset}"));
                table.row([
                    offset.to_string(),
                    length.to_string(),
                    kind.to_string(),
                    source.unwrap_or_default(),
                ]);
            }
            text += &format!(
                "\n{}, {}:\n{}",
                shown(file.path),
                counted(ranges.len(), "range"),
                table.render()
            );
        }
    }
    let lists = [
        ("added", &paths.added),
        ("removed", &paths.removed),
        ("mode, type or link changed", &paths.retyped),
    ];
    for (what, list) in lists {
        list.iter().for_each(|path| text += &format!("{what}: {}\n", shown(path)));
    }
    text
}

fn conclusion(Totals { same, moved, new }: Totals, new_stored: u64) -> String {
    let [same, moved, new, fetched] = [same, moved, new, new_stored].map(size);
    format!("{same} same, {moved} moved, {new} new; a node with the base would fetch {fetched}")
}
