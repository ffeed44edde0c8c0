//! Arguments, environment, progress, text and JSON. Nothing outside this module prints.

/// Runs the command that the process's arguments name.
pub fn run() -> std::process::ExitCode {
    std::process::ExitCode::FAILURE
}
