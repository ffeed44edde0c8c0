//! Seeded inputs.

use serde_json::{Value, json};

/// Bytes that neither compress nor share anything with another seed's.
pub fn random(seed: u64, len: usize) -> Vec<u8> {
    // BLAKE3 is optimised even in debug builds, which a generator written here would not be.
    let mut bytes = vec![0; len];
    blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof().fill(&mut bytes);
    bytes
}

/// Little-endian bf16 values with the skewed exponents of trained weights.
pub fn weights(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = random(seed, len);
    for word in bytes.as_chunks_mut::<2>().0 {
        let noise = u16::from_le_bytes(*word);
        let exponent = 122 - (noise >> 7 | 0x100).trailing_zeros() as u16;
        *word = (noise & 0x807f | exponent << 7).to_le_bytes();
    }
    bytes
}

/// A valid profile. Change a field by assigning to it: `profile["firmware"] = "2".into()`.
pub fn profile() -> Value {
    json!({
        "schema": "onggi.profile.v1",
        "model_source": format!("sha256:{}", "1".repeat(64)),
        "options": format!("sha256:{}", "2".repeat(64)),
        "device": "rngd",
        "runtime": "rngd-pd@fafd820",
        "sdk": "2026.4.0",
        "compiler": "2026.4.0+a1b2",
        "firmware": "2026.4.0",
        "format": "runnable",
        "layout": "bf16-rows",
        "topology": "fusion8-mesh2",
        "tp": 1,
        "batch": 4,
        "sequence": 256,
    })
}
