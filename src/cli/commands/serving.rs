//! `cat` and `kserve`.

use clap::Subcommand;

use crate::cli::invocation::Invocation;
use crate::error::Result;

#[derive(Subcommand)]
pub enum ServingCommand {}

impl ServingCommand {
    pub async fn run(self, _invocation: &Invocation) -> Result<()> {
        match self {}
    }
}
