//! `convoke status`, `convoke trace` and the reports of stalls find the rank at fault, across hosts and communicators.
//!
//! Four ranks, two of them on GPUs, make steps of a sum in their `tp` and one in their `dp`. Each `tp` spans both hosts.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, thread};

use convoke::{DataType, Op, Request, Result};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::hosts::{Hosts, Network, alone, on_hosts};
use crate::job::{self, Job, after};
use crate::support::{self, Process, wait_until};
use crate::worker::Worker;

const CONVOKE: &str = env!("CARGO_BIN_EXE_convoke");
const LAYOUT: &str = "1 1g 2 2g";
const NASTY_NAME: &str = "dp \"\x1b[2J\n\u{202e}";

/// `mode` says what goes wrong, and `culprit` on which rank.
pub fn play(mode: &str, culprit: usize) -> Result<()> {
    let world = Worker::join()?;
    let me = world.place().0;
    if mode == "idle" {
        thread::sleep(support::TIMEOUT);
    }
    let group = |color: usize, name: &str| {
        let communicator = world.communicator.split(Some(color as u32), 0)?.unwrap();
        communicator.set_name(name);
        Worker::new(communicator)
    };
    let sum = |group: &Worker| {
        group.run(&[1], 1, |from, to| [Request::all_reduce(from, to, 1, DataType::U32, Op::Sum)])
    };
    let (tp, dp, twin) = (group(me % 2, "tp")?, group(me / 2, NASTY_NAME)?, group(me % 2, "twin")?);
    println!("under way");
    let outcome = (0..if mode == "short" { 10 } else { usize::MAX }).try_for_each(|step| {
        match (mode, me == culprit) {
            ("skip", true) if step == 2 => thread::sleep(support::TIMEOUT),
            ("deadlock", true) if step == 2 => _ = sum(&twin)?,
            ("receive", true) => {
                _ = world.run(&[], 5, |_, to| [Request::receive(to, 5, DataType::U32, 0)])?
            }
            ("churn", _) => _ = sum(&group(step % 2 * me, "")?)?,
            ("slow" | "short", is_slow) => {
                thread::sleep(Duration::from_millis(if is_slow { 240 } else { 200 }))
            }
            _ => {}
        }
        sum(&tp).and_then(|_| sum(&dp)).map(drop)
    });
    // A rank that left would give its peers another cause.
    if let Err(error) = outcome {
        println!("error: {error}");
        thread::sleep(support::TIMEOUT);
    }
    Ok(())
}

fn start(hosts: &Hosts, part: &str, variables: &[(&str, &str)]) -> Job {
    let mut job = Job::start_with(hosts, LAYOUT, &format!("groups {part}"), |_, rank| {
        _ = rank.envs(variables.iter().copied())
    });
    job.wait_for_output("under way");
    job
}

fn status(hosts: &Hosts, arguments: &[&str]) -> String {
    Process::run(&mut hosts.on(1, Command::new(CONVOKE).arg("status").args(arguments))).success()
}

/// The job, once it `is_ripe`.
#[track_caller]
fn ask_until(hosts: &Hosts, is_ripe: impl Fn(&Value) -> bool) -> Value {
    let start = Instant::now();
    loop {
        let mut answer: Value = serde_json::from_str(&status(hosts, &["--json"])).unwrap();
        assert_eq!((&answer["format"], answer["jobs"].as_array().unwrap().len()), (&json!(1), 1), "{answer}");
        if is_ripe(&answer["jobs"][0]) {
            return answer["jobs"][0].take();
        }
        assert!(start.elapsed() < Duration::from_secs(60), "{answer}");
        thread::sleep(Duration::from_millis(100));
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().unwrap().iter()
}

/// The processes whose ranks wait.
fn waiting(job: &Value) -> usize {
    let ranks = items(&job["communicators"]).flat_map(|it| items(&it["ranks"]));
    ranks.filter(|rank| rank["state"] == "waiting").count()
}

fn root_pids(job: &Value) -> Vec<u64> {
    items(&job["roots"])
        .flat_map(|root| items(&root["ranks"]))
        .map(|rank| rank["pid"].as_u64().unwrap())
        .collect()
}

#[test]
fn a_rank_that_skips_a_call_is_the_root_and_names_stay_text() {
    on_hosts(2, Network::Tcp, &[], |hosts| {
        for culprit in [2, 3] {
            let job = start(hosts, &format!("skip {culprit}"), &[]);
            let (pid, answer) = (job.ranks[culprit].id(), ask_until(hosts, |it| waiting(it) == 3));
            assert_eq!(root_pids(&answer), [u64::from(pid)], "{answer}");
            assert!(items(&answer["communicators"]).any(|it| it["name"] == NASTY_NAME));
            let text = status(hosts, &[&job.ranks[0].id().to_string()]);
            assert!(
                after("Stuck: ", &text).contains(&format!("(process {pid} on host2) waits for nobody")),
                "{text}"
            );
            assert!(
                text.contains(r#""dp \"\u{1b}[2J\n\u{202e}""#) && !text.contains(['\x1b', '\u{202e}']),
                "{text}"
            );
            let listing = status(hosts, &[]);
            assert!(listing.contains("4 processes on 2 hosts, with 7 communicators"), "{listing}");
            println!("{text}{listing}");
        }
    });
}

#[test]
fn a_stopped_process_is_the_root_also_when_it_is_the_one_that_is_asked_for() {
    on_hosts(2, Network::Tcp, &[], |hosts| {
        for culprit in [1, 2] {
            let mut job = start(hosts, "run 0", &[]);
            job.ranks[culprit].signal(Signal::STOP);
            let answer = ask_until(hosts, |it| waiting(it) == 3);
            assert_eq!(root_pids(&answer), [u64::from(job.ranks[culprit].id())], "{answer}");
            let text = status(hosts, &[&job.ranks[1].id().to_string()]);
            assert!(after("Stuck: ", &text).contains("does not answer"), "{text}");
            job.ranks[culprit].signal(Signal::KILL);
            ask_until(hosts, |it| it.to_string().contains("has ended") && it.to_string().contains("died"));
        }
    });
}

#[test]
fn a_deadlock_across_two_communicators_is_given_as_its_cycle() {
    on_hosts(2, Network::Tcp, &[], |hosts| {
        for culprit in [0, 3] {
            let job = start(hosts, &format!("deadlock {culprit}"), &[]);
            let answer = ask_until(hosts, |it| waiting(it) == 4);
            let mut pids = root_pids(&answer);
            pids.sort_unstable();
            pids.dedup();
            let pair = [culprit % 2, culprit % 2 + 2].map(|rank| u64::from(job.ranks[rank].id()));
            assert_eq!((&answer["roots"][0]["kind"], &pids[..]), (&json!("deadlock"), &pair[..]), "{answer}");
        }
    });
}

#[test]
fn a_receive_shows_its_direction_and_its_peer() {
    on_hosts(2, Network::Tcp, &[], |hosts| {
        for culprit in [2, 3] {
            let _job = start(hosts, &format!("receive {culprit}"), &[]);
            ask_until(hosts, |it| {
                it.to_string().contains(r#""call":"receive(count 5, u32) from rank 0","direction":"receive""#)
            });
        }
    });
}

#[test]
fn a_rank_that_is_a_fifth_slower_stands_out_and_those_that_it_delays_do_not() {
    on_hosts(2, Network::Tcp, &[], |hosts| {
        // The stand-in's GPUs are slow themselves, so there the culprit need only lead.
        for (layout, culprit, named) in [("1 1 2 2", 2, usize::MAX), (LAYOUT, 3, 1)] {
            let job = Job::start(hosts, layout, &format!("groups slow {culprit}"));
            let came_last = |rank: &Value| rank["overall"]["came_last"].as_u64() > Some(15);
            // This one waits for the culprit, on the same kind of device, and then holds up a third.
            let is_delayed = |rank: &Value| {
                rank["pid"] == job.ranks[culprit - 2].id() && rank["overall"]["waited_s"].as_f64() > Some(0.2)
            };
            wait_until("the job runs", || job.ranks.iter().all(|rank| rank.output().contains("under way")));
            ask_until(hosts, |it| {
                let slow: Vec<_> = items(&it["stragglers"]).take(named).map(|rank| &rank["pid"]).collect();
                let ranks = || items(&it["communicators"]).flat_map(|it| items(&it["ranks"]));
                slow == [job.ranks[culprit].id()] && ranks().any(came_last) && ranks().any(is_delayed)
            });
            println!("{}", status(hosts, &[&job.ranks[0].id().to_string()]));
        }
    });
}

#[test]
fn the_error_at_the_deadline_gives_the_root_in_another_communicator() {
    on_hosts(2, Network::Tcp, &[], |hosts| {
        let mut job = start(hosts, "skip 3", &[("CONVOKE_TIMEOUT", "8")]);
        // Rank 0 shares no group with rank 3.
        job.ranks[0].wait_for_output("error: ");
        let (output, pid) = (job.ranks[0].output(), job.ranks[3].id());
        let error = after("error: ", &output);
        assert!(error.contains(&format!("(process {pid} on host2) waits for nobody")), "{output}");
    });
}

#[test]
fn asking_again_and_again_harms_no_communicator_that_comes_or_goes() {
    on_hosts(2, Network::Tcp, &[], |hosts| {
        let mut job = start(hosts, "churn 0", &[]);
        (0..40).for_each(|_| drop(status(hosts, &[&job.ranks[0].id().to_string()])));
        assert!(job.ranks.iter_mut().all(|rank| rank.status().is_none() && !rank.output().contains("error")));
    });
}

#[test]
fn nccls_tools_get_its_json_where_they_ask_for_a_port() {
    alone(|| {
        let start = |rank: usize| {
            let mut command = support::this_test("groups skip 3");
            job::place(&mut command, rank, 4);
            Process::start(
                command.env("NCCL_COMM_ID", "localhost:29500").env("NCCL_RAS_ADDR", "127.0.0.1:28028"),
            )
        };
        let mut job = Job { ranks: (0..4).map(start).collect() };
        job.wait_for_output("under way");
        wait_until("a communicator shows that a rank lags", || {
            let mut stream = BufReader::new(TcpStream::connect("127.0.0.1:28028").unwrap());
            for (request, reply) in [
                ("CLIENT PROTOCOL 2", "SERVER PROTOCOL 2\n"),
                ("TIMEOUT 5", "OK\n"),
                ("SET FORMAT json", "OK\n"),
            ] {
                let mut line = String::new();
                writeln!(stream.get_mut(), "{request}").and_then(|()| stream.read_line(&mut line)).unwrap();
                assert_eq!(line, reply);
            }
            let mut text = String::new();
            write!(stream.get_mut(), "verbose status\r\n")
                .and_then(|()| stream.read_to_string(&mut text))
                .unwrap();
            let answer: Value = serde_json::from_str(&text).unwrap();
            assert_eq!(answer["communicators_count"], 7);
            let counts = |it: &Value| {
                Vec::from_iter(items(&it["ranks"]).map(|rank| rank["collective_counts"]["AllReduce"].clone()))
            };
            items(&answer["communicators"])
                .any(|it| counts(it) == [3, 2] && it["ranks"][1]["pid"] == job.ranks[3].id())
        });
    });
}

#[test]
fn all_of_256_processes_answer() {
    alone(|| {
        let start = |rank: usize| {
            let mut command = support::this_test("groups idle 0");
            job::place(&mut command, rank, 256);
            Process::start(
                command.env("NCCL_COMM_ID", "localhost:29500").env("NCCL_HOSTID", (rank / 16).to_string()),
            )
        };
        let mut job = Job { ranks: (0..256).map(start).collect() };
        job.wait_for_output("Transports");
        let since = Instant::now();
        let text =
            Process::run(Command::new(CONVOKE).args(["status", &job.ranks[9].id().to_string()])).success();
        support::report(format_args!("took {:.2?}", since.elapsed()));
        assert!(text.contains("ranks 0-255 [") && text.contains("does not wait"), "{text}");
    });
}

#[test]
fn traces_merge_into_a_timeline_on_which_the_clocks_agree() {
    on_hosts(2, Network::Tcp, &[], |hosts| {
        let folder = tempfile::tempdir().unwrap();
        let (stem, timeline) = (folder.path().join("trace"), folder.path().join("timeline.json"));
        start(hosts, "short 3", &[("CONVOKE_TRACE", stem.to_str().unwrap())]).success();
        // As if the second host's clocks, its time of day too, were an hour ahead.
        for file in fs::read_dir(&folder)
            .unwrap()
            .map(|it| it.unwrap().path())
            .filter(|it| it.to_str().unwrap().contains("trace.host2"))
        {
            let shift = |time: &mut Value| *time = json!(time.as_u64().unwrap() + 3_600_000_000_000);
            let shifted = |line: &str| {
                let mut batch: Value = serde_json::from_str(line).unwrap();
                shift(&mut batch["written_ns"]);
                batch["calls"]
                    .as_array_mut()
                    .unwrap()
                    .iter_mut()
                    .for_each(|call| shift(&mut call["begin_ns"]));
                format!("{batch}\n")
            };
            fs::write(
                &file,
                fs::read_to_string(&file).unwrap().lines().map(shifted).collect::<String>()
                    + "{\"format\":1,\"comm",
            )
            .unwrap();
        }
        let said =
            Process::run(Command::new(CONVOKE).arg("trace").arg(&stem).arg("-o").arg(&timeline)).success();
        assert!(said.contains("80 calls of 8 ranks"), "{said}");

        let timeline: Value = serde_json::from_slice(&fs::read(timeline).unwrap()).unwrap();
        let named =
            |name: &'static str| items(&timeline["traceEvents"]).filter(move |event| event["name"] == name);
        assert!(
            named("all_reduce")
                .all(|call| call["args"]["bytes"] == 4 && call["args"]["algorithm"].is_string())
        );
        assert!(named("all_reduce").all(|call| call["ts"].as_f64() < Some(600e6)));
        assert_eq!(named("all_reduce").filter(|call| call["args"]["number"] == 10).count(), 8);
        for name in ["tp, rank 0 on hip:0", "rank 0 on host"] {
            let is_named = |track: &&Value| track["args"]["name"].as_str().unwrap().ends_with(name);
            let tracks: Vec<_> = named("thread_name").filter(is_named).map(|track| &track["tid"]).collect();
            let is_long = |wait: &&Value| tracks.contains(&&wait["tid"]) && wait["dur"].as_f64() > Some(1e3);
            assert!(named("waits for rank 1").filter(is_long).count() >= 5, "{name}");
        }
    });
}
