//! Starting the programs in a known environment, and reading what they print.

use std::env;
use std::process::Command;

use serde_json::Value;

use crate::support::{Process, tools};

/// `line`, split at spaces, on host ranks. It starts with the name of one of our programs.
pub fn host(line: &str) -> Command {
    let mut words = words(line);
    let mut command = Command::new(words.next().unwrap());
    isolate(command.args(words));
    command
}

/// As [`host`], on the stand-in's GPUs.
pub fn stand_in(line: &str) -> Option<Command> {
    let mut command = host(line);
    command.envs(tools::stand_in_env()?);
    Some(command)
}

/// As [`host`], under mpirun. `line` starts with mpirun's own flags.
pub fn mpirun(line: &str) -> Option<Command> {
    let mut command = tools::program("mpirun")?;
    isolate(command.args(["--allow-run-as-root", "--oversubscribe"]).args(words(line)));
    Some(command)
}

/// Drops the caller's settings, and keeps the job on loopback.
pub fn isolate(command: &mut Command) {
    for name in env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
        let is_setting = ["NCCL_", "RCCL_", "CONVOKE_", "FI_"].iter().any(|prefix| name.starts_with(prefix));
        if is_setting && !name.starts_with("CONVOKE_TEST_") {
            command.env_remove(name);
        }
    }
    command.envs([("CONVOKE_DEVICE", "host"), ("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_IB_DISABLE", "1")]);
}

fn words(line: &str) -> impl Iterator<Item = &str> {
    line.split_whitespace().map(|word| match word {
        "convoke" => env!("CARGO_BIN_EXE_convoke"),
        "all_gather_perf" => env!("CARGO_BIN_EXE_all_gather_perf"),
        "all_reduce_perf" => env!("CARGO_BIN_EXE_all_reduce_perf"),
        word => word,
    })
}

/// All that `command` prints, if it ends with `status`.
#[track_caller]
pub fn output(command: &mut Command, status: i32) -> String {
    let ended = Process::run(command);
    assert_eq!(ended.status.code(), Some(status), "{command:?}: {ended}");
    ended.output
}

/// The JSON with which that output starts. mpirun may add words of its own.
#[track_caller]
pub fn json(command: &mut Command, status: i32) -> Value {
    let text = output(command, status);
    let first = serde_json::Deserializer::from_str(&text).into_iter().next().and_then(Result::ok);
    first.unwrap_or_else(|| panic!("this is no JSON:\n{text}"))
}

/// The field `name` of each item of `list`.
#[track_caller]
pub fn column(list: &Value, name: &str) -> Value {
    list.as_array().unwrap().iter().map(|item| item[name].clone()).collect()
}

/// The cells of a perf table.
pub fn rows(table: &str) -> Vec<Vec<&str>> {
    table.lines().filter(|line| line.starts_with(' ')).map(|line| line.split_whitespace().collect()).collect()
}

#[track_caller]
pub fn assert_says(text: &str, facts: &[&str]) {
    for fact in facts {
        assert!(text.contains(fact), "no {fact:?} in:\n{text}");
    }
}

/// Fails unless `command` prints one line, with `facts` in it, and ends with status 2.
#[track_caller]
pub fn assert_refused(command: &mut Command, facts: &[&str]) {
    let ended = Process::run(command);
    assert!(ended.status.code() == Some(2) && ended.output.lines().count() == 1, "{command:?}: {ended}");
    assert_says(&ended.output, facts);
}
