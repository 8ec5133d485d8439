//! Ranks that die, leave, disagree or drop off the network.

use std::env;
use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::hosts::{Hosts, Network, on_hosts};
use crate::job::{Job, after};
use crate::rank::{INTERRUPTED, LARGE};
use crate::support::{self, Ended};

on_every_network!(
    a_killed_rank_is_named_on_every_survivor,
    a_cut_link_is_an_error_on_both_sides,
    a_rank_that_has_left_is_an_error_for_those_who_need_it,
    calls_that_choose_different_algorithms_are_a_mismatch,
    an_exit_after_the_last_call_costs_no_peer_its_result,
    an_exit_in_the_middle_of_calls_keeps_its_status,
);

fn a_killed_rank_is_named_on_every_survivor(network: Network) {
    on_hosts(4, network, &[], |hosts| {
        // Of eight ranks, those three and five places on have neither a link nor data in common with a rank.
        for (victim, layout) in [(0, "1 1 2 2 3 3 4 4"), (2, "1g 2 3g 4")] {
            let mut job = start_running(hosts, layout, None);
            let (mut victim_process, since) = (job.ranks.remove(victim), Instant::now());
            victim_process.signal(Signal::KILL);
            assert_all_fail_within(Duration::from_secs(1), since, &mut job);
            job.wait()
                .iter()
                .for_each(|survivor| assert_error(survivor, &[&format!("rank {victim} ("), "died"]));
        }
    });
}

fn a_cut_link_is_an_error_on_both_sides(network: Network) {
    cut_a_link(network, None);
}

#[test]
fn a_cut_link_is_an_error_at_a_shorter_deadline() {
    cut_a_link(Network::Tcp, Some(5));
}

fn cut_a_link(network: Network, timeout: Option<u64>) {
    on_hosts(3, network, &[], |hosts| {
        let mut job = start_running(hosts, "1 2g 3", timeout);
        hosts.cut(3);
        // The ranks take a moment more to agree on whom to blame.
        let limit = Duration::from_secs(timeout.map_or(30, |seconds| seconds + 2));
        assert_all_fail_within(limit, Instant::now(), &mut job);
        let ended = job.wait();
        ended[..2].iter().for_each(|rank| assert_error(rank, &["rank 2"]));
        assert_error(&ended[2], &["rank "]);
    });
}

fn a_rank_that_has_left_is_an_error_for_those_who_need_it(network: Network) {
    on_hosts(2, network, &[], |hosts| {
        let cases = ["1 2", "1g 2g"].into_iter().flat_map(|layout| (0..3).map(move |way| (layout, way)));
        let start = |(port, (layout, way))| {
            let place = format!("host1:{port}");
            Job::start_with(hosts, layout, &format!("leave-early {way}"), |_, rank| {
                _ = rank.env("NCCL_COMM_ID", &place)
            })
        };
        for job in (29500..).zip(cases).map(start).collect::<Vec<_>>() {
            let ended = job.wait();
            network.assert_used(&ended[0].output);
            assert_error(&ended[0], &["rank 1 (", "destroyed its communicator"]);
            assert!(ended[1].status.success(), "{}", ended[1]);
        }
    });
}

fn calls_that_choose_different_algorithms_are_a_mismatch(network: Network) {
    on_hosts(4, network, &[], |hosts| {
        for layout in ["1 2 3 4", "1 1g 2g 2 3"] {
            for rank in Job::start(hosts, layout, "disagree 2").wait() {
                network.assert_used(&rank.output);
                assert_error(
                    &rank,
                    &["ranks disagree", "rank 2 called", &format!("count {LARGE},"), "count 8,"],
                );
            }
        }
    });
}

fn an_exit_after_the_last_call_costs_no_peer_its_result(network: Network) {
    on_hosts(3, network, &[], |hosts| {
        for run in 0..stress_runs() {
            let part = format!("sum-and-exit {}", [8, LARGE][run % 2]);
            network.assert_used(&Job::start(hosts, "1g 2g 3", &part).success()[0]);
        }
    });
}

fn an_exit_in_the_middle_of_calls_keeps_its_status(network: Network) {
    on_hosts(3, network, &[], |hosts| {
        for run in 0..stress_runs() {
            for rank in Job::start(hosts, "1g 2 3", &format!("exit-meanwhile {}", run * 7919 % 30_000)).wait()
            {
                network.assert_used(&rank.output);
                // The first to exit may be missed by a rank that is still in its first call.
                let was_missed =
                    rank.status.code() == Some(1) && after("error: ", &rank.output).contains("exited");
                assert!(rank.status.code() == Some(INTERRUPTED) || was_missed, "{rank}");
                assert!(
                    !rank.output.contains("has not returned") && !rank.output.contains("panicked"),
                    "{rank}"
                );
            }
        }
    });
}

fn start_running(hosts: &Hosts, layout: &str, timeout: Option<u64>) -> Job {
    let deadline = || timeout.map(|seconds| ("CONVOKE_TIMEOUT", seconds.to_string()));
    let mut job = Job::start_with(hosts, layout, "sum-for-ever 40000", |_, rank| _ = rank.envs(deadline()));
    job.wait_for_output("under way");
    hosts.network.assert_used(&job.ranks[0].output());
    job
}

#[track_caller]
fn assert_all_fail_within(limit: Duration, since: Instant, job: &mut Job) {
    job.wait_for_output("error: ");
    let took = since.elapsed();
    support::report(format_args!("every rank knew after {took:.0?}"));
    assert!(took < limit, "it took {took:?}, and {limit:?} are promised");
}

#[track_caller]
fn assert_error(rank: &Ended, words: &[&str]) {
    let error = after("error: ", &rank.output);
    assert!(
        rank.status.code() == Some(1) && words.iter().all(|word| error.contains(word)),
        "expected {words:?}; {rank}"
    );
}

fn stress_runs() -> usize {
    env::var("STRESS_RUNS").map_or(4, |runs| runs.parse().unwrap())
}
