//! Arguments, environment, progress, text and JSON. Nothing outside this module prints.

mod args;
mod cache;
mod commands;
mod console;
mod delivery;
mod global;
mod input;
mod invocation;
mod keys;
mod output;
mod selection;
mod source_tree;
mod sources;
mod stop;
mod store;
mod table;
mod values;

use std::process::ExitCode;
use std::sync::Arc;

use self::args::Cli;
use self::console::Console;
use self::invocation::Invocation;
use self::output::Output;
use crate::error::{Error, Kind};
use crate::runtime::{Limits, Runtime};

/// Runs the command that the process's arguments name, and returns its exit code.
pub fn run() -> ExitCode {
    let Cli { global, command } = match args::parse() {
        Ok(cli) => cli,
        Err(code) => return code.into(),
    };
    keep_freed_buffers();
    let limits = Limits::detect(global.workers.map(usize::from));
    let console = match command.is_daemon() {
        true => Console::install_structured(global.quiet, global.verbose),
        false => Console::install(global.quiet, global.verbose),
    };
    let output = Output::new(global.json || command.always_prints_json(), console.clone());
    let executor = tokio::runtime::Builder::new_multi_thread()
        // These only move bytes, and more of them would mostly wake each other.
        .worker_threads(limits.threads.div_ceil(2))
        .enable_all()
        .build();
    let executor = match executor {
        Ok(executor) => executor,
        Err(cause) => {
            let error = Error::new(Kind::Unavailable, format!("cannot start: {cause}"));
            return output
                .emit(Err(error.hint("raise the limits on threads and open files")), None)
                .into();
        }
    };
    let scope = Runtime::new(limits).begin();
    let invocation = Arc::new(Invocation::new(scope.op().clone(), global, output));
    let code = executor.block_on(async {
        let _progress = console.show_progress(&invocation.op);
        stop::supervise(&invocation, scope, command).await
    });
    // Whatever is still blocked, such as a name lookup, is not worth waiting for.
    executor.shutdown_background();
    code.into()
}

/// glibc hands each large buffer back to the kernel when it is freed, and the next one is faulted in
/// page by page. Frames come and go by the thousand. It also grows a heap by as little as it can, each
/// time with a system call.
fn keep_freed_buffers() {
    #[cfg(target_env = "gnu")]
    // SAFETY: these calls only set thresholds, and no other thread exists yet.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 8 << 20);
        libc::mallopt(libc::M_TOP_PAD, 2 << 20);
    }
}
