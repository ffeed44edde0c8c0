//! A signature as it is stored: a Sigstore bundle with a message signature over a manifest.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::digest::Digest;
use crate::error::{Error, Result};
use crate::text::size;

/// A bundle with a certificate and a transparency log's proof takes about a tenth of this.
pub const MAX_BUNDLE_BYTES: u64 = 128 << 10;
const MEDIA_TYPE: &str = "application/vnd.dev.sigstore.bundle.v0.3+json";
const ALGORITHM: &str = "SHA2_256";

/// A well-formed bundle. Whether its signature is right is for a key to say.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Bundle {
    /// The artifact that it claims to sign.
    pub digest: Digest,
    /// ECDSA, in DER.
    pub signature: Vec<u8>,
    /// Which key it claims to be from.
    pub key_hint: Option<String>,
    json: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Fields {
    media_type: String,
    message_signature: Option<MessageSignature>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct MessageSignature {
    message_digest: MessageDigest,
    signature: String,
}

#[derive(Deserialize)]
struct MessageDigest {
    algorithm: String,
    digest: String,
}

impl Bundle {
    /// `public_key` is the signer's, in DER.
    pub fn new(digest: Digest, signature: &[u8], public_key: &[u8]) -> Self {
        let key_hint = STANDARD.encode(Digest::of(public_key).0);
        let json = json!({
            "mediaType": MEDIA_TYPE,
            "verificationMaterial": {"publicKey": {"hint": key_hint}},
            "messageSignature": {
                "messageDigest": {"algorithm": ALGORITHM, "digest": STANDARD.encode(digest.0)},
                "signature": STANDARD.encode(signature),
            },
        });
        Self {
            digest,
            signature: signature.into(),
            key_hint: Some(key_hint),
            json: json.to_string(),
        }
    }

    /// Keeps the fields that it does not know, such as a transparency log's entry.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let refused = |why: &str| Error::corrupt(format!("the bundle {why}"));
        let too_large = || refused(&format!("is larger than {}", size(MAX_BUNDLE_BYTES)));
        if bytes.len() as u64 > MAX_BUNDLE_BYTES {
            return Err(too_large());
        }
        let whole: Value = serde_json::from_slice(bytes).map_err(|_| refused("is not JSON"))?;
        let fields = Fields::deserialize(&whole).ok().filter(|it| it.media_type == MEDIA_TYPE);
        let fields = fields.ok_or_else(|| refused(&format!("is not of the type {MEDIA_TYPE}")))?;
        let MessageSignature { message_digest, signature } =
            fields.message_signature.ok_or_else(|| refused("has no messageSignature"))?;
        let digest = STANDARD.decode(message_digest.digest).ok().and_then(|it| it.try_into().ok());
        let digest = digest.filter(|_| message_digest.algorithm == ALGORITHM).map(Digest);
        let key_hint =
            whole.pointer("/verificationMaterial/publicKey/hint").and_then(Value::as_str);
        Ok(Self {
            digest: digest.ok_or_else(|| refused("does not sign a SHA-256"))?,
            signature: STANDARD
                .decode(signature)
                .map_err(|_| refused("has a malformed signature"))?,
            key_hint: key_hint.map(Into::into),
            // Numbers may come out longer than they went in.
            json: Some(whole.to_string())
                .filter(|json| json.len() as u64 <= MAX_BUNDLE_BYTES)
                .ok_or_else(too_large)?,
        })
    }

    /// On one line, without a line end.
    pub fn json(&self) -> &str {
        &self.json
    }
}
