//! The `quantmill` program.

fn main() -> std::process::ExitCode {
    quantmill_cli::main(std::env::args_os(), vec![]).into()
}
