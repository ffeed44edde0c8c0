//! The real flag that is nearest to a mistyped one.

use clap::Command;

/// What other tools call our flags. The first that the command has is suggested.
const SYNONYMS: [(&[&str], &[&str]); 5] = [
    (&["dest", "destination", "output", "out", "path", "target"], &["dir", "to"]),
    (&["dry-run", "dryrun", "plan", "plan-only"], &["dry-run", "plan-only"]),
    (&["force", "overwrite"], &["replace", "force"]),
    (&["name", "tag"], &["ref"]),
    (&["profile", "request"], &["profile", "request"]),
];

/// Among the flags of `commands`, without its dashes. `None` if none is near.
pub fn nearest_flag<'a>(commands: &[&'a Command], typed: &str) -> Option<&'a str> {
    let typed = typed.trim_start_matches('-').split('=').next()?.to_lowercase();
    let arguments = commands.iter().flat_map(|command| command.get_arguments());
    let flags: Vec<_> =
        arguments.filter(|it| !it.is_hide_set()).filter_map(|it| it.get_long()).collect();
    let synonyms = SYNONYMS.iter().filter(|(theirs, _)| theirs.contains(&typed.as_str()));
    let mut ours = synonyms.flat_map(|(_, ours)| ours.iter());
    ours.find_map(|name| flags.iter().copied().find(|flag| flag == name)).or_else(|| {
        // The first measure forgives slips of the finger, the second words in another order.
        let likeness = |flag: &'a str| {
            (strsim::jaro_winkler(&typed, flag).max(strsim::sorensen_dice(&typed, flag)), flag)
        };
        let best = flags.iter().copied().map(likeness).max_by(|a, b| a.0.total_cmp(&b.0));
        best.filter(|(likeness, _)| *likeness >= 0.7).map(|(_, flag)| flag)
    })
}
