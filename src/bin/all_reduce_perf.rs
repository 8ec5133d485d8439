//! `convoke perf all_reduce`, under the name that it has in rccl-tests.

fn main() -> std::process::ExitCode {
    convoke::run_program(Some("all_reduce"))
}
