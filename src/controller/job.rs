//! The Job that compiles one variant, made from a CronJob's template.

use std::sync::Arc;

use k8s_openapi::api::batch::v1::{CronJob, Job};
use k8s_openapi::api::core::v1::EnvVar;
use kube::{Resource, ResourceExt};

use crate::digest::Digest;
use crate::error::{Error, Result};
use crate::kubernetes::artifact_set::{ArtifactSet, fit_label};

/// On every compile Job. Its value is the set's name.
pub const SET_LABEL: &str = "onggi.io/compiles-for";
const HASH_DIGITS: usize = 12;
/// Leaves room within a label's 63 characters, which the Job's name has to fit.
const NAME_START: usize = 40;

#[derive(Clone, Debug, PartialEq)]
pub struct CompileJob {
    pub set: Arc<ArtifactSet>,
    pub cron_job: String,
    /// As JSON.
    pub profile: String,
}

impl CompileJob {
    /// It follows from what is compiled, so the API server refuses a second Job for the same
    /// variant, whichever controller asks and whatever that remembers.
    pub fn name(&self) -> String {
        let start: String =
            self.set.name_any().replace('.', "-").chars().take(NAME_START).collect();
        let uid = self.set.uid().unwrap_or_default();
        format!("{start}-{}", short_hash(&format!("{uid}\n{}\n{}", self.cron_job, self.profile)))
    }

    /// `NAMESPACE/NAME`.
    pub fn key(&self) -> String {
        format!("{}/{}", self.set.namespace().unwrap_or_default(), self.name())
    }

    pub fn build(&self, template: CronJob) -> Result<Job> {
        let Some(spec) = template.spec.filter(|spec| spec.suspend == Some(true)) else {
            return Err(Error::invalid(format!("the CronJob {} is not suspended", self.cron_job))
                .hint("set its spec.suspend to true, since it serves only as a template"));
        };
        let given = spec.job_template.metadata.unwrap_or_default();
        let mut job = Job { spec: spec.job_template.spec, ..Job::default() };
        job.metadata.name = Some(self.name());
        (job.metadata.labels, job.metadata.annotations) = (given.labels, given.annotations);
        job.labels_mut().insert(SET_LABEL.into(), fit_label(&self.set.name_any()));
        job.metadata.owner_references = self.set.controller_owner_ref(&()).map(|mut owner| {
            // Blocking needs the right to update the set's finalizers.
            owner.block_owner_deletion = None;
            vec![owner]
        });

        let spec = job.spec.get_or_insert_default();
        // The finished Job is the record that this variant has been tried.
        spec.ttl_seconds_after_finished = None;
        let pod = spec.template.spec.get_or_insert_default();
        let ours = [
            // Kubernetes would expand $(NAME) in a value, and reads $$ as $.
            ("ONGGI_PROFILE", self.profile.replace('$', "$$")),
            ("ONGGI_VARIANT", short_hash(&self.profile)),
        ]
        .map(|(name, value)| EnvVar {
            name: name.into(),
            value: Some(value),
            value_from: None,
        });
        for container in pod.containers.iter_mut().chain(pod.init_containers.iter_mut().flatten()) {
            let variables = container.env.get_or_insert_default();
            variables.retain(|given| ours.iter().all(|own| own.name != given.name));
            // First, so that the template's own variables can refer to them.
            variables.splice(0..0, ours.clone());
        }
        Ok(job)
    }
}

fn short_hash(text: &str) -> String {
    Digest::of(text.as_bytes()).hex()[..HASH_DIGITS].into()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn compile(set: &str, uid: &str, profile: &str) -> CompileJob {
        let metadata = json!({"namespace": "a", "name": set, "uid": uid});
        let set = serde_json::from_value(json!({"metadata": metadata, "spec": {"candidates": []}}));
        CompileJob { set: Arc::new(set.unwrap()), cron_job: "cc".into(), profile: profile.into() }
    }

    fn template(suspend: Value) -> CronJob {
        let env = json!([{"name": "OWN", "value": "1"}, {"name": "ONGGI_PROFILE", "value": "old"}]);
        let pod =
            json!({"initContainers": [{"name": "a"}], "containers": [{"name": "b", "env": env}]});
        let job = json!({
            "metadata": {"name": "ignored", "labels": {"queue": "npu"}},
            "spec": {"ttlSecondsAfterFinished": 0, "backoffLimit": 1, "template": {"spec": pod}},
        });
        let spec = json!({"schedule": "@yearly", "suspend": suspend, "jobTemplate": job});
        serde_json::from_value(json!({"spec": spec})).unwrap()
    }

    #[test]
    fn every_container_gets_the_profile_as_text_and_the_job_outlives_its_run() {
        let wanted = compile("llama", "u1", r#"{"sdk":"$(OWN)"}"#);
        let job = json!(wanted.build(template(json!(true))).unwrap());
        let profile = json!({"name": "ONGGI_PROFILE", "value": r#"{"sdk":"$$(OWN)"}"#});
        let pod = &job["spec"]["template"]["spec"];
        assert_eq!(pod["initContainers"][0]["env"][0], profile);
        let variables = pod["containers"][0]["env"].as_array().unwrap();
        assert_eq!((variables.len(), &variables[0]), (3, &profile));
        assert_eq!(job["spec"].get("ttlSecondsAfterFinished"), None);
        assert_eq!(job["spec"]["backoffLimit"], 1);
        assert_eq!(job["metadata"]["name"], wanted.name());
        assert_eq!(job["metadata"]["labels"], json!({"queue": "npu", SET_LABEL: "llama"}));
        assert_eq!(job["metadata"]["ownerReferences"][0]["uid"], "u1");
    }

    #[test]
    fn a_cron_job_that_runs_by_itself_is_no_template() {
        for suspend in [json!(false), Value::Null] {
            let error = compile("llama", "u1", "{}").build(template(suspend)).unwrap_err();
            assert!(error.cause.contains("not suspended"));
        }
    }

    #[test]
    fn the_name_follows_from_the_set_and_the_profile_and_fits_a_label() {
        let name = |uid, profile| compile(&"a.".repeat(100), uid, profile).name();
        assert_eq!(name("u1", "p"), name("u1", "p"));
        assert!(name("u1", "p") != name("u2", "p") && name("u1", "p") != name("u1", "q"));
        assert!(name("u1", "p").len() <= 63 && !name("u1", "p").contains('.'));
    }
}
