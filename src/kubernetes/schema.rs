//! OpenAPI schemas for our own value types, and the test that the chart's CRDs are current.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};

use crate::digest::Digest;

impl JsonSchema for Digest {
    fn schema_name() -> Cow<'static, str> {
        "Digest".into()
    }

    fn inline_schema() -> bool {
        true
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "string", "pattern": "^sha256:[0-9a-f]{64}$"})
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use kube::CustomResourceExt;

    use crate::kubernetes::artifact_node::ArtifactNode;
    use crate::kubernetes::artifact_set::ArtifactSet;

    #[test]
    fn the_charts_crds_are_current() {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("deploy/chart/crds");
        for crd in [ArtifactSet::crd(), ArtifactNode::crd()] {
            let file = folder.join(format!("{}.json", crd.spec.names.plural));
            let generated = serde_json::to_string_pretty(&crd).unwrap() + "\n";
            if std::env::var_os("UPDATE_CRDS").is_some() {
                std::fs::write(&file, &generated).unwrap();
            }
            let is_current = std::fs::read_to_string(&file).unwrap() == generated;
            assert!(is_current, "{} is stale; run this test with UPDATE_CRDS=1", file.display());
        }
    }
}
