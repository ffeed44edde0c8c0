//! `log`: how refs have changed.
