//! `rollback`, `log`, `du` and `sign`.

use clap::Subcommand;

use crate::cli::invocation::Invocation;
use crate::error::Result;

#[derive(Subcommand)]
pub enum ReleaseCommand {}

impl ReleaseCommand {
    pub async fn run(self, _invocation: &Invocation) -> Result<()> {
        match self {}
    }
}
