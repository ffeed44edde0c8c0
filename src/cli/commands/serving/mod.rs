//! `cat` and `kserve`.

mod cat;
mod kserve;
mod storage_uri;

use clap::Subcommand;

use crate::cli::invocation::Invocation;
use crate::error::Result;

#[derive(Subcommand)]
pub enum ServingCommand {
    Cat(cat::Cat),
    Kserve(kserve::Kserve),
}

impl ServingCommand {
    pub async fn run(self, invocation: &Invocation) -> Result<()> {
        match self {
            Self::Cat(command) => command.run(invocation).await,
            Self::Kserve(command) => command.run(invocation).await,
        }
    }
}
