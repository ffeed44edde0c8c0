//! Standard error: messages, and progress as a bar on a terminal or as plain lines elsewhere.

use std::fmt::Debug;
use std::io::{IsTerminal, Write, stderr};
use std::sync::Arc;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::Mutex;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::runtime::{Operation, Task};
use crate::text::{escaped, size};

const BAR_AFTER: Duration = Duration::from_millis(300);
const BAR_EVERY: Duration = Duration::from_millis(100);
const LINE_EVERY: Duration = Duration::from_secs(3);
const BAR: &str = "{msg} {wide_bar} {decimal_bytes} of {decimal_total_bytes} ({percent}%), \
                   {decimal_bytes_per_sec}, {eta} left";

#[derive(Clone)]
pub struct Console {
    is_quiet: bool,
    bar: Arc<Mutex<Option<ProgressBar>>>,
}

impl Console {
    /// Also makes it the place where `tracing` events go.
    pub fn install(is_quiet: bool, is_verbose: bool) -> Self {
        let console = Self { is_quiet, bar: Arc::default() };
        let subscriber = tracing_subscriber::registry()
            .with(our_events(is_quiet, is_verbose))
            .with(console.clone());
        let _ = tracing::subscriber::set_global_default(subscriber);
        console
    }

    /// For a daemon: each `tracing` event is a line of JSON, and there is no progress.
    pub fn install_structured(is_quiet: bool, is_verbose: bool) -> Self {
        let lines = tracing_subscriber::fmt::layer()
            .json()
            .flatten_event(true)
            .with_span_list(false)
            .with_target(false);
        let subscriber = tracing_subscriber::registry().with(our_events(is_quiet, is_verbose));
        let _ = tracing::subscriber::set_global_default(subscriber.with(lines.with_writer(stderr)));
        Self { is_quiet: true, bar: Arc::default() }
    }

    /// Writes whole lines, which the caller has made safe for a terminal.
    pub fn say(&self, text: &str) {
        let write = || drop(stderr().write_all(format!("{}\n", text.trim_end()).as_bytes()));
        match &*self.bar.lock() {
            Some(bar) => bar.suspend(write),
            None => write(),
        }
    }

    pub fn is_quiet(&self) -> bool {
        self.is_quiet
    }

    pub fn clear_progress(&self) {
        if let Some(bar) = self.bar.lock().replace(ProgressBar::hidden()) {
            bar.finish_and_clear();
        }
    }

    /// Shows progress for as long as the task is kept.
    pub fn show_progress(&self, op: &Operation) -> Option<Task<()>> {
        let (console, op) = (self.clone(), op.clone());
        match (self.is_quiet, stderr().is_terminal()) {
            (true, _) => None,
            (_, true) => Some(Task::spawn(console.draw_bar(op))),
            _ => Some(Task::spawn(console.write_lines(op))),
        }
    }

    async fn draw_bar(self, op: Operation) {
        tokio::time::sleep(BAR_AFTER).await;
        loop {
            if let Some((label, done, total)) = op.progress().now() {
                let mut bar = self.bar.lock();
                let bar = bar.get_or_insert_with(|| {
                    let style = ProgressStyle::with_template(BAR).expect("the template is valid");
                    ProgressBar::new(total).with_style(style)
                });
                // The rate of one step says nothing about the next.
                if bar.message() != label || done < bar.position() {
                    bar.set_position(done);
                    bar.reset_eta();
                }
                bar.set_length(total);
                bar.set_position(done);
                bar.set_message(label);
            }
            tokio::time::sleep(BAR_EVERY).await;
        }
    }

    async fn write_lines(self, op: Operation) {
        loop {
            tokio::time::sleep(LINE_EVERY).await;
            if let Some((label, done, total)) = op.progress().now() {
                let percent = done * 100 / total.max(1);
                self.say(&format!("{label} {} of {} ({percent}%)", size(done), size(total)));
            }
        }
    }
}

/// Not those of the SDK, which can hold credentials.
fn our_events(is_quiet: bool, is_verbose: bool) -> Targets {
    let level = match (is_verbose, is_quiet) {
        (true, _) => Level::DEBUG,
        (_, true) => Level::WARN,
        _ => Level::INFO,
    };
    Targets::new().with_target(env!("CARGO_CRATE_NAME"), level)
}

impl<S: Subscriber> Layer<S> for Console {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let prefix = if *event.metadata().level() <= Level::WARN { "warning: " } else { "" };
        event.record(&mut |_: &Field, message: &dyn Debug| {
            self.say(&format!("{prefix}{}", escaped(format_args!("{message:?}"))));
        });
    }
}
