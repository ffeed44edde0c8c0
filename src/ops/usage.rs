//! `du`: what refs take up in the store.
