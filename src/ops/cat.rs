//! `cat`: one file of an artifact, as a verified stream.
