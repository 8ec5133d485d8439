//! The `convoke` program.

fn main() -> std::process::ExitCode {
    convoke::run_program(None)
}
