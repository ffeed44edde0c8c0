use clap::{Args, CommandFactory};
use clap_complete::Shell;

use crate::cli::args::Cli;
use crate::cli::invocation::Invocation;
use crate::error::Result;

/// Print a script that completes onggi's commands and flags in a shell
#[derive(Args)]
#[command(after_help = "\
Example:
  source <(onggi completions bash)")]
pub struct Completions {
    /// The shell
    shell: Shell,
}

impl Completions {
    pub fn run(self, invocation: &Invocation) -> Result<()> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Cli::command(), "onggi", &mut script);
        let script = String::from_utf8_lossy(&script);
        invocation.output.set("script", &script);
        invocation.output.print(script);
        Ok(())
    }
}
