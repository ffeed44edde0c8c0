//! A profile as it was written, in either syntax: keys in order, with their lines.

/// One key with its value.
pub struct RawField {
    pub key: String,
    pub line: Option<usize>,
    pub value: FieldValue,
}

pub enum FieldValue {
    /// Exactly as written: YAML's `2.10` and `no` are not a number and a truth value.
    Text(String),
    /// A JSON number or truth value, whose spelling other tools do not keep.
    Bare(String),
    Null,
    Map(Vec<RawField>),
    /// A list, or anything under an unknown key.
    Other,
}

/// The number of the line that holds the byte at `offset`.
pub fn line_at(source: &str, offset: usize) -> Option<usize> {
    source.get(..offset).map(|before| 1 + before.matches('\n').count())
}
