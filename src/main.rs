fn main() -> std::process::ExitCode {
    onggi::run()
}
