//! Promotion, rollback, history and usage.
