//! What `NCCL_DEBUG` prints, and what a Rust program's own subscriber gets.

use std::{fs, thread};

use convoke::{Collectives, Communicator, Device, Op};
use tracing::Level;

use crate::program::{assert_says, host, isolate, output, stand_in};
use crate::support::{Events, in_child};

const SWEEP: &str = "all_reduce_perf -b 4 -e 1M -f 64 -n 2 -g 3";

/// The log of [`SWEEP`] on host ranks: the layout, the transports, the algorithms, and why.
const FACTS: [&str; 5] = [
    "rank 2 of 3 runs on",
    "3 ranks on 1 host, over shared memory",
    "large calls work on the peers' buffers",
    "one-shot/flagged is the choice for all_reduce(count 1, f32, sum): the call is small",
    "/mapped is the choice for all_reduce(count 262144, f32, sum): the call is large",
];

fn logged(output: &str) -> Vec<&str> {
    output.lines().filter(|line| !line.starts_with(['#', ' '])).collect()
}

#[test]
fn info_is_a_few_lines_that_say_what_was_chosen_and_why() {
    assert_eq!(logged(&output(&mut host(SWEEP), 0)), [""; 0]);
    let said = output(host(SWEEP).env("NCCL_DEBUG", "info").env("NCCL_ALGO", "ring"), 0);
    let lines = logged(&said);
    assert!(lines.len() < 15 && lines.iter().all(|line| line.contains(" convoke INFO ")), "{said}");
    assert_says(&said, &FACTS);
    assert_says(&said, &["ignoring NCCL_ALGO"]);
}

#[test]
fn info_says_why_ranks_keep_out_of_each_others_buffers() {
    let said = output(host(SWEEP).env("NCCL_DEBUG", "INFO").env("CONVOKE_ZERO_COPY", "0"), 0);
    assert_says(
        &said,
        &["all data goes through slots: CONVOKE_ZERO_COPY is 0", "two-shot/slots is the choice"],
    );

    let Some(mut command) = stand_in("all_reduce_perf -b 8 -e 8 -n 1 -g 4") else { return };
    let said = output(command.env("NCCL_DEBUG", "INFO").env("STAND_IN_DEVICES", "4"), 0);
    assert_says(
        &said,
        &["with device hip:3", "over peer memory", "slots: not all the GPUs have coherent access"],
    );
    assert!(logged(&said).len() < 15, "{said}");
}

#[test]
fn the_log_can_go_to_a_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("log");
    let said = output(host(SWEEP).env("NCCL_DEBUG", "INFO").env("NCCL_DEBUG_FILE", &path), 0);
    assert_eq!(logged(&said), [""; 0]);
    assert_says(&fs::read_to_string(path).unwrap(), &FACTS);
}

#[test]
fn a_rust_program_gets_the_same_through_its_own_subscriber() {
    in_child(isolate, || {
        let events = Events::up_to(Level::INFO);
        tracing::subscriber::set_global_default(events.clone()).unwrap();
        thread::scope(|scope| {
            for rank in Communicator::threads(&[Device::Host; 3]).unwrap() {
                scope.spawn(move || {
                    for count in [1, 1 << 18] {
                        rank.all_reduce(&vec![1f32; count], &mut vec![0.0; count], Op::Sum).unwrap();
                    }
                });
            }
        });
        assert_says(&events.texts().join("\n"), &FACTS);
    });
}
