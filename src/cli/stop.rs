//! Running a command until it ends, times out or is told to stop.

use std::future::pending;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use futures::FutureExt;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{sleep, timeout};

use super::commands::Command;
use super::invocation::Invocation;
use crate::error::{Error, Kind};
use crate::runtime::{CLEANUP_TIMEOUT, Scope};

/// For clean-up after a signal, or when the store is in trouble. What is left expires or is collected.
const HASTY_CLEANUP_TIMEOUT: Duration = Duration::from_secs(1);
/// After a signal we are gone by then, leaving any clean-up to the next run.
const HARD_STOP: Duration = Duration::from_millis(1700);
/// How long the output may then take.
const LAST_WORDS: Duration = Duration::from_millis(200);

/// Returns the exit code, having written the output.
pub async fn supervise(invocation: &Arc<Invocation>, scope: Scope, command: Command) -> u8 {
    let signalled = first_signal().shared();
    start_watchdog(invocation);
    let timed_out = async {
        let Some(limit) = invocation.global.timeout else { return pending().await };
        sleep(limit).await;
        let cause = format!("timed out after {}", humantime::format_duration(limit));
        Error::new(Kind::Unavailable, cause)
            .hint("raise --timeout, or run with -v to see what is slow")
    };

    // A cancelled command is dropped, which undoes what it began. Only a server winds down itself.
    let winds_down = command.winds_down();
    let (outcome, signal) = tokio::select! {
        biased;
        outcome = command.run(invocation, signalled.clone().map(drop).boxed()) => {
            match signalled.peek().filter(|_| winds_down) {
                Some(&number) => (Err(Error { hint: None, ..cancelled(number) }), Some(number)),
                None => (outcome, None),
            }
        }
        number = signalled.clone(), if !winds_down => (Err(cancelled(number)), Some(number)),
        error = timed_out => (Err(error), None),
    };
    let in_haste =
        outcome.as_ref().is_err_and(|e| matches!(e.kind, Kind::Cancelled | Kind::Unavailable));
    let patience = if in_haste { HASTY_CLEANUP_TIMEOUT } else { CLEANUP_TIMEOUT };
    let clean_up = async {
        scope.finish(patience).await;
        // A daemon's own operations have been cancelled with it.
        let _ = timeout(HASTY_CLEANUP_TIMEOUT, invocation.op.runtime().cleaned_up()).await;
    };
    tokio::select! {
        () = clean_up => {}
        _ = signalled, if signal.is_none() => {}
    }
    invocation.stamp_stats(invocation.op.traffic().usage());
    invocation.output.emit(outcome, signal)
}

/// Ends the process soon after a signal, whatever it is waiting for. It has a thread and an executor
/// of its own, since a write to a full pipe can block any other.
fn start_watchdog(invocation: &Arc<Invocation>) {
    let invocation = invocation.clone();
    let watch = move || {
        let Ok(executor) = tokio::runtime::Builder::new_current_thread().enable_io().build() else {
            return;
        };
        let number = executor.block_on(async { first_signal().await });
        thread::sleep(HARD_STOP);
        let (emitted, done) = mpsc::channel();
        let emit =
            move || emitted.send(invocation.output.emit(Err(cancelled(number)), Some(number)));
        let _ = thread::Builder::new().spawn(emit);
        let code = done.recv_timeout(LAST_WORDS).unwrap_or(128 + number);
        // SAFETY: it takes no pointers. Unlike `exit`, it does not try to flush standard output.
        unsafe { libc::_exit(code.into()) }
    };
    // Without it a signal still ends the command, only perhaps later.
    let _ = thread::Builder::new().name("onggi-watchdog".into()).spawn(watch);
}

/// Installs the handlers at once. Without them, PID 1 would ignore both signals.
fn first_signal() -> impl Future<Output = u8> + Send + use<> {
    let waits = [SignalKind::terminate(), SignalKind::interrupt()].map(|kind| {
        let listener = signal(kind);
        async move {
            match listener {
                Ok(mut listener) => listener.recv().await,
                Err(_) => pending().await,
            };
            kind.as_raw_value() as u8
        }
        .boxed()
    });
    futures::future::select_all(waits).map(|(number, ..)| number)
}

fn cancelled(signal: u8) -> Error {
    let name = if i32::from(signal) == libc::SIGINT { "SIGINT" } else { "SIGTERM" };
    Error::new(Kind::Cancelled, format!("stopped by {name}"))
        .hint("run the command again to carry on")
}
