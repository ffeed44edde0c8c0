//! From a set's status to the build that a volume on this node gets.

use crate::digest::Digest;
use crate::error::{Error, Kind, Result};
use crate::kubernetes::access::Grant;
use crate::kubernetes::artifact_set::{ArtifactSet, VariantState};
use crate::kubernetes::node_fields::Labels;
use crate::names::RefName;
use crate::text::escaped;

/// The error is transient if the controller may simply not have caught up yet.
pub fn manifest_for(
    set: Option<&ArtifactSet>,
    name: &str,
    grant: &Grant,
    labels: &Labels,
) -> Result<(Digest, RefName)> {
    let name = escaped(name.chars().take(253).collect::<String>());
    let Some(set) = set else {
        let cause = format!("there is no ArtifactSet {name} in {}", escaped(grant.namespace()));
        return Err(Error::new(Kind::NotFound, cause)
            .hint("apply it, or correct `artifactSet`")
            .transient());
    };
    let look_up = || {
        if !set.spec.selects(labels) {
            return Err(Error::new(Kind::NoMatch, "its nodeSelector leaves this node out")
                .hint(format!("give the pod a node affinity for {}", set.node_label())));
        }
        let fields = set.spec.node_fields().values(labels)?;
        let request_hash = set.spec.request_hash();
        let mut current = set.variants().iter().filter(|it| it.request_hash == request_hash);
        let Some(variant) = current.find(|variant| variant.fields == fields) else {
            return Err(Error::new(Kind::Unavailable, "it has not been resolved for this node")
                .hint("if this lasts, check that onggi's controller is running")
                .transient());
        };
        let (Some(manifest), Some(found_by)) = (variant.manifest, &variant.found_by) else {
            let (kind, transient) = match variant.state {
                VariantState::NoMatch | VariantState::Failed => (Kind::NoMatch, false),
                state => (Kind::Unavailable, state == VariantState::Warming),
            };
            let cause =
                format!("no build for this node ({:?}): {}", variant.state, variant.message);
            return Err(Error { transient, ..Error::new(kind, cause) });
        };
        // The status may be older than the last change to `access`.
        let found_by = found_by.parse()?;
        if grant.allows(&found_by) {
            Ok((manifest, found_by))
        } else {
            Err(grant.refusal(found_by))
        }
    };
    look_up().map_err(|error| error.about(format!("ArtifactSet {name}")))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::kubernetes::access::Access;

    const BUILD: Digest = Digest([1; 32]);

    fn look_up(access: &str, labels: serde_json::Value) -> Result<(Digest, RefName)> {
        let set = json!({
            "metadata": {"namespace": "team-a", "name": "llama"},
            "spec": {
                "candidates": ["prod/*"],
                "fromNodeLabels": {"firmware": "fw"},
                "nodeSelector": {"npu": "yes"},
            },
            "status": {"variants": [
                {"fields": {"firmware": "1"}, "state": "Warming", "nodes": 1,
                 "manifest": BUILD, "ref": "prod/one", "next": Digest([2; 32])},
                {"fields": {"firmware": "2"}, "state": "Failed", "nodes": 1, "message": "oom"},
                {"fields": {"firmware": "4"}, "state": "Ready", "nodes": 1,
                 "manifest": BUILD, "ref": "prod/one", "requestHash": "of an earlier request"},
            ]},
        });
        let grant = Access::from_json(access).unwrap().grant("team-a");
        let (set, labels) = (serde_json::from_value(set), serde_json::from_value(labels));
        manifest_for(Some(&set.unwrap()), "llama", &grant, &labels.unwrap())
    }

    #[test]
    fn a_volume_gets_the_manifest_and_not_the_next_build() {
        let got = look_up(r#"{"team-a": ["prod/*"]}"#, json!({"npu": "yes", "fw": "1"}));
        assert_eq!(got.unwrap(), (BUILD, "prod/one".parse().unwrap()));
    }

    #[test]
    fn access_that_was_withdrawn_counts_before_the_status_changes() {
        let got = look_up(r#"{"team-a": ["prod/two"]}"#, json!({"npu": "yes", "fw": "1"}));
        assert_eq!(got.unwrap_err().kind, Kind::Denied);
    }

    #[test]
    fn a_node_without_a_build_says_why_and_waits_only_for_the_controller() {
        for (labels, expected, waits) in [
            (json!({"fw": "1"}), "affinity for onggi.io/team-a.llama", false),
            (json!({"npu": "yes"}), "no label fw", false),
            (json!({"npu": "yes", "fw": "2"}), "(Failed): oom", false),
            (json!({"npu": "yes", "fw": "3"}), "not been resolved", true),
            (json!({"npu": "yes", "fw": "4"}), "not been resolved", true),
        ] {
            let error = look_up(r#"{"*": ["*"]}"#, labels).unwrap_err();
            assert!(error.to_string().contains(expected) && error.transient == waits, "{error}");
        }
    }
}
