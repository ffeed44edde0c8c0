//! What a build was made from and for, and whether it is what a node asks for.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::digest::Digest;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Schema {
    #[serde(rename = "onggi.profile.v1")]
    V1,
}

/// A profile or a request. The serde form is the one inside manifests and reports.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Profile {
    pub schema: Schema,
    pub model_source: Digest,
    pub options: Digest,
    pub device: String,
    pub runtime: String,
    pub sdk: String,
    pub compiler: String,
    pub firmware: String,
    pub format: String,
    pub layout: String,
    pub topology: String,
    pub tp: u32,
    pub batch: u32,
    pub sequence: u32,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub extra: BTreeMap<String, String>,
}
