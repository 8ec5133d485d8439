//! The examples do what they say. They are the ones that `cargo test` has built beside this test.

use std::env;
use std::path::PathBuf;
use std::process::Command;

use crate::support::{self, Process};

#[test]
fn training_converges_on_threads() {
    let Some(train) = example("train") else { return };
    assert_converges(&run(&mut Command::new(train)), 4);
}

#[test]
fn training_converges_under_mpirun() {
    let (Some(train), Some(mut mpirun)) = (example("train"), support::tools::program("mpirun")) else {
        return;
    };
    assert_converges(&run(mpirun.args(["--allow-run-as-root", "--oversubscribe", "-np", "3"]).arg(train)), 3);
}

#[test]
fn training_converges_after_the_loss_of_a_rank() {
    let Some(survive) = example("survive") else { return };
    let output = run(&mut Command::new(survive));
    assert!(output.contains("on 4 ranks") && output.contains("since rank 0"), "{output}");
    assert_converges(&output, 3);
}

fn example(name: &str) -> Option<PathBuf> {
    let path = env::current_exe().unwrap().with_file_name("../examples").join(name);
    if !path.exists() {
        support::skip("the examples are not built; `cargo build --examples` does it");
    }
    path.exists().then_some(path)
}

fn run(command: &mut Command) -> String {
    Process::run(command.env("NCCL_SOCKET_IFNAME", "lo")).success()
}

fn assert_converges(output: &str, ranks: usize) {
    let loss = |start: &str| {
        let line = output.lines().find(|line| line.starts_with(start)).expect(output);
        line.rsplit(' ').next().unwrap().parse::<f32>().unwrap()
    };
    assert!(loss("step   0") > 1.0 && loss(&format!("step 100 on {ranks} ranks")) < 1e-6, "{output}");
}
