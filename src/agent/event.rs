//! An error as a pod's `FailedMount` event: in the terms of the volume and the chart, never of flags.

use tonic::{Code, Status};

use crate::error::{Error, Kind, Setting};

/// Leaves room for the kubelet's own words in an event of 1,024 bytes.
const MAX_CAUSE_BYTES: usize = 600;

pub fn to_status(error: &Error) -> Status {
    let code = match error.kind {
        Kind::InvalidInput => Code::InvalidArgument,
        Kind::NoMatch | Kind::NotFound => Code::NotFound,
        Kind::Denied | Kind::Untrusted => Code::PermissionDenied,
        Kind::Corrupt => Code::DataLoss,
        Kind::NoSpace => Code::ResourceExhausted,
        Kind::Busy | Kind::Cancelled => Code::Aborted,
        Kind::Unavailable => Code::Unavailable,
        _ => Code::FailedPrecondition,
    };
    Status::new(code, message(error))
}

pub fn message(error: &Error) -> String {
    let cause = &error.cause[..error.cause.floor_char_boundary(MAX_CAUSE_BYTES)];
    let ellipsis = if cause.len() < error.cause.len() { "…" } else { "" };
    let hint = match error.setting {
        Some(setting) => advice(setting),
        None => error.hint.as_deref(),
    };
    format!("{cause}{ellipsis}{}", hint.map(|hint| format!("; {hint}")).unwrap_or_default())
}

/// The command line's hint is dropped whole, since it may also suggest refs of other namespaces.
fn advice(setting: Setting) -> Option<&'static str> {
    Some(match setting {
        Setting::Candidates => "check the volume attribute `candidates`",
        Setting::Profile => "check the volume attributes `request` and `fromNodeLabels`",
        Setting::Include => "check the volume attribute `include`",
        Setting::Artifact => "have its publisher push it again, whole and with a profile",
        Setting::Trust => "have it signed by a key in `trust.keys` of onggi's chart",
        Setting::Store => "check `store` in onggi's chart",
        Setting::Credentials => "check `credentials` in onggi's chart",
        Setting::Destination | Setting::Cache => "check the disk of `stateDir` in onggi's chart",
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hint_about_flags_is_replaced_and_any_other_is_kept() {
        let error = Error::new(Kind::NotFound, "there is no ref a");
        let suggesting = error.clone().adjust(Setting::Candidates, "did you mean secret/a?");
        let expected = "there is no ref a; check the volume attribute `candidates`";
        assert_eq!(message(&suggesting), expected);
        assert_eq!(message(&error.clone().adjust(Setting::Grace, "--grace")), error.cause);
        assert_eq!(message(&error.hint("push it")), "there is no ref a; push it");
    }

    #[test]
    fn a_long_cause_leaves_room_for_the_hint() {
        let text = message(&Error::invalid(format!("a{}", "한".repeat(1000))).hint("shorten it"));
        assert!(text.len() < 700 && text.ends_with("한…; shorten it"), "{text}");
    }
}
