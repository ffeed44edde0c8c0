//! `node`.

use clap::Subcommand;
use futures::future::BoxFuture;

use crate::cli::invocation::Invocation;
use crate::error::Result;

#[derive(Subcommand)]
pub enum NodeCommand {}

impl NodeCommand {
    pub fn is_daemon(&self) -> bool {
        match *self {}
    }

    pub async fn run(
        self,
        _invocation: &Invocation,
        _shutdown: BoxFuture<'static, ()>,
    ) -> Result<()> {
        match self {}
    }
}
