//! Arguments, environment, progress, text and JSON. Nothing outside this module prints.

mod args;
mod commands;
mod console;
mod delivery;
mod invocation;
mod nesting;
mod report;
mod selection;
mod stop;
mod table;
mod values;

use std::process::ExitCode;
use std::sync::Arc;

use self::args::Cli;
use self::console::Console;
use self::invocation::Invocation;
use self::report::Report;
use crate::context::{Context, Limits};
use crate::error::{Error, Kind};

/// Runs the command that the process's arguments name, and returns its exit code.
pub fn run() -> ExitCode {
    let Cli { global, command } = match args::parse() {
        Ok(cli) => cli,
        Err(code) => return code.into(),
    };
    keep_freed_buffers();
    let limits = Limits::detect(global.workers.map(usize::from));
    let console = Console::install(global.quiet, global.verbose);
    let report = Report::new(global.json || command.always_prints_json(), console.clone());
    let runtime = tokio::runtime::Builder::new_multi_thread()
        // These only move bytes, and more of them would mostly wake each other.
        .worker_threads(limits.threads.div_ceil(2))
        .enable_all()
        .build();
    let runtime = match runtime {
        Ok(runtime) => runtime,
        Err(cause) => {
            let error = Error::new(Kind::Unavailable, format!("cannot start: {cause}"));
            return report
                .emit(Err(error.hint("raise the limits on threads and open files")), None)
                .into();
        }
    };
    let invocation = Arc::new(Invocation::new(Context::new(limits), global, report));
    let code = runtime.block_on(async {
        let _progress = console.show_progress(&invocation.ctx);
        stop::supervise(&invocation, command).await
    });
    // Whatever is still blocked, such as a name lookup, is not worth waiting for.
    runtime.shutdown_background();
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
