//! The timing of links at start-up. The stand-in's clock shows the speeds that it is told to, on any machine.

use std::process::Command;

use convoke::Transport::{PeerMemory, SharedMemory};
use convoke::{Communicator, Device};
use serde_json::{Value, json};
use tracing::Level;

use super::{ACCESS, DIRECT, Expected, check};
use crate::stand_in;
use crate::support::{Events, Process, in_child, role, this_test};

const PEER: (&str, &str) = ("STAND_IN_PEER_SPEED", "1100,14000");
const HOST: (&str, &str) = ("STAND_IN_HOST_SPEED", "3200,11000");

fn doctor(settings: &[(&'static str, &str)], flags: &[&str]) -> Option<String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_convoke"));
    Some(Process::run(command.envs(stand_in(settings)?).arg("doctor").args(flags)).output)
}

/// How many kernels this test launches in a child that has `role`.
fn launches(role: &str, settings: &[(&'static str, &str)]) -> Option<usize> {
    let said = Process::run(this_test(role).envs(stand_in(settings)?).env("STAND_IN_TRACE", "1")).success();
    Some(said.matches("call of hipModuleLaunchKernel").count())
}

/// What the debug log says of the link from rank 0 to rank 1, for each of two communicators.
fn check_log(settings: &[(&'static str, &str)], devices: [usize; 2], expected: &str) {
    let Some(variables) = stand_in(settings) else { return };
    let body = || {
        let events = Events::up_to(Level::DEBUG);
        tracing::subscriber::set_global_default(events.clone()).unwrap();
        (0..2).for_each(|_| drop(Communicator::threads(&devices.map(Device::Hip)).unwrap()));
        let texts = events.texts();
        let found: Vec<_> =
            texts.iter().filter_map(|text| text.strip_prefix("rank 0 reaches rank 1 over ")).collect();
        assert_eq!(found, [expected; 2]);
    };
    in_child(|command| _ = command.envs(variables.clone()), body);
}

#[test]
fn each_kind_of_link_is_timed() {
    let off = ("NCCL_P2P_DISABLE", "1");
    check_log(&[PEER, HOST], [0, 1], "PCIe peer access: 1.1 µs, 14.0 GB/s");
    check_log(&[PEER, ("STAND_IN_LINK", "xgmi")], [0, 1], "NVLink or xGMI: 1.1 µs, 14.0 GB/s");
    check_log(&[HOST, (ACCESS, "none")], [0, 1], "host memory: 3.2 µs, 11.0 GB/s");
    check_log(&[HOST, off], [0, 1], "host memory: 3.2 µs, 11.0 GB/s");
    check_log(&[HOST, off], [0, 0], "host memory: 3.2 µs, 11.0 GB/s");
    check_log(&[("STAND_IN_OWN_SPEED", "500,64000")], [0, 0], "the GPU's own memory: 0.5 µs, 64.0 GB/s");
}

#[test]
fn a_peer_link_that_host_memory_beats_is_given_up_at_both_ends_without_a_warning() {
    let quietly = |transports| Expected { transports, warning: None };
    check(2, &[(ACCESS, "slow:1>0")], quietly(&[SharedMemory]));
    check(4, &[(ACCESS, "slow:0>2,3>1")], quietly(&[PeerMemory, SharedMemory]));
    check_log(&[HOST, (ACCESS, "slow")], [0, 1], "host memory: 3.2 µs, 11.0 GB/s");
}

#[test]
fn a_peer_link_that_is_a_little_slower_is_kept() {
    check(2, &[("STAND_IN_PEER_SPEED", "1500,11000")], DIRECT);
}

#[test]
fn interrupted_timings_cost_no_link() {
    ["2", "3", "5"].into_iter().for_each(|every| check(3, &[("STAND_IN_INTERRUPT", every)], DIRECT));
}

#[test]
fn a_link_whose_every_timing_is_interrupted_keeps_its_nominal_speed() {
    let always = ("STAND_IN_INTERRUPT", "1");
    check_log(&[HOST, always, ("NCCL_P2P_DISABLE", "1")], [0, 0], "host memory: 2.5 µs, 20.0 GB/s");
    check(2, &[always], DIRECT);
}

/// An interrupted kernel takes 2 ms.
#[test]
fn ranks_on_a_gpu_that_is_always_interrupted_spend_8_ms_on_timing() {
    if role().is_some() {
        return std::mem::forget(Communicator::threads(&[Device::Hip(0); 4]).unwrap());
    }
    let Some(interrupted) = launches("ranks", &[("STAND_IN_INTERRUPT", "1"), ("NCCL_P2P_DISABLE", "1")])
    else {
        return;
    };
    assert_eq!(interrupted, 4);
}

/// Rank 0 has no part in the slow link.
#[test]
fn the_log_has_the_slowest_link_of_each_kind_on_the_host() {
    let settings = [PEER, HOST, ("STAND_IN_DEVICES", "3"), (ACCESS, "slow:2>1")];
    let Some(variables) = stand_in(&settings) else { return };
    let body = || {
        let events = Events::up_to(Level::INFO);
        tracing::subscriber::set_global_default(events.clone()).unwrap();
        drop(Communicator::threads(&Device::gpus().unwrap()).unwrap());
        let texts = events.texts();
        let count = |fact| texts.iter().filter(|text| text.contains(fact)).count();
        let speeds = "rank 0 use PCIe peer access (1.1 µs, 14.0 GB/s) and host memory (3.2 µs, 11.0 GB/s)";
        assert_eq!((count(speeds), count("moves 11.0 GB/s there, and only 1.4")), (1, 2), "{texts:#?}");
    };
    in_child(|command| _ = command.envs(variables.clone()), body);
}

#[test]
fn a_split_only_checks_its_new_mappings() {
    if let Some(splits) = role() {
        let ranks = Communicator::threads(&[0, 1].map(Device::Hip)).unwrap();
        let split = |rank: &Communicator| {
            (0..splits.parse().unwrap()).map(|_| rank.split(Some(0), 0).unwrap()).collect::<Vec<_>>()
        };
        let children = std::thread::scope(|scope| {
            [&ranks[0], &ranks[1]].map(|rank| scope.spawn(move || split(rank))).map(|it| it.join().unwrap())
        });
        // Their ends would launch kernels too.
        return std::mem::forget((ranks, children));
    }
    let Some(without) = launches("0", &[]) else { return };
    // Each rank writes test data, and reads its peer's. A busy machine may repeat the first start-up's test.
    let added = launches("20", &[]).unwrap() - without;
    assert_eq!((added + 10) / 20, 4, "{added}");
}

#[test]
fn the_doctor_shows_both_ways_and_the_one_in_use() {
    let settings = [PEER, HOST, ("STAND_IN_DEVICES", "3"), (ACCESS, "slow:2>0")];
    let Some(said) = doctor(&settings, &[]) else { return };
    let said = said.split_whitespace().collect::<Vec<_>>().join(" ");
    for fact in [
        "hip:0 - PCIe/ok PCIe/ok",
        "hip:0 hip:1 1.1 µs, 14.0 GB/s * 3.2 µs, 11.0 GB/s hip:0",
        "µs, 1.4 GB/s 3.2 µs, 11.0 GB/s * hip:1",
        "from 4 B one-shot",
        "No problems found.",
    ] {
        assert!(said.contains(fact), "no {fact:?} in {said}");
    }
}

#[test]
fn the_doctor_names_the_remedy_for_a_stale_link() {
    let Some(said) = doctor(&[HOST, (ACCESS, "stale:0>1")], &["--json"]) else { return };
    let found: Value = serde_json::from_str(&said).unwrap();
    let hip =
        found["machines"][0]["runtimes"].as_array().unwrap().iter().find(|it| it["name"] == "HIP").unwrap();
    assert_eq!((&hip["links"][0]["proven"], &hip["speeds"][0]["peer_memory"]), (&json!(false), &Value::Null));
    assert_eq!(hip["speeds"][0]["host_memory"]["latency_ns"], 3200);
    let problems = found["problems"].to_string();
    assert!(problems.contains("a running kernel") && problems.contains("7.2"), "{problems}");
}
