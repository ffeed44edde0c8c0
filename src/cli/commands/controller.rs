//! `controller`.

use clap::Subcommand;
use futures::future::BoxFuture;

use crate::cli::invocation::Invocation;
use crate::error::Result;

#[derive(Subcommand)]
pub enum ControllerCommand {}

impl ControllerCommand {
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
