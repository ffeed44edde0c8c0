//! `sign`: adding signatures to artifacts.
