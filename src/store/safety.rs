//! The steps on which the invariants rest. Tests leave each out in turn, to show that the
//! simulation notices; a release cannot.

use super::Store;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// A writer reads the marks after writing its entry.
    ReadMarksBeforeSeal,
    /// A writer then confirms that the record and the packs exist.
    ConfirmKeysBeforeSeal,
    /// A writer reads the marks after writing its seal.
    ReadMarksAfterSeal,
    /// A writer then confirms that its entry exists.
    ConfirmEntryAfterSeal,
    /// A reader takes a lease before it resolves anything.
    TakeLease,
    /// A reader that meets a missing pack lists the records again.
    ListRecordsAgain,
}

impl Store {
    #[cfg(not(test))]
    pub fn performs(&self, _step: Step) -> bool {
        true
    }

    #[cfg(test)]
    pub fn performs(&self, step: Step) -> bool {
        *self.omitted.lock() != Some(step)
    }

    #[cfg(test)]
    pub fn omit(&self, step: Option<Step>) {
        *self.omitted.lock() = step;
    }
}
