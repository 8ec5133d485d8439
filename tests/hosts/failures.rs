//! Ranks that die, leave, disagree or drop off the network.

use std::env;
use std::process::Command;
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

#[test]
fn survivors_shrink_by_all_ranks_of_a_host_that_has_gone_silent() {
    on_hosts(3, Network::Tcp, &[], |hosts| {
        let mut job = Job::start(hosts, "1 1 2 2 3 3 3", "survive");
        job.wait_for_output("under way");
        hosts.silence(3);
        job.ranks.truncate(4);
        job.success().iter().for_each(|output| assert_eq!(after("left: ", output), "4 ranks"));
    });
}

#[test]
fn a_shrink_names_a_late_rank_whose_host_goes_silent() {
    on_hosts(2, Network::Tcp, &[], |hosts| {
        let mut job = Job::start(hosts, "1 2", "shrink-awaiting 1");
        job.wait_for_output("under way");
        let since = Instant::now();
        hosts.silence(2);
        job.ranks.truncate(1);
        assert_all_fail_within(Duration::from_secs(30), since, &mut job);
        assert_error(&job.wait()[0], &["rank 1 is lost"]);
    });
}

#[test]
fn survivors_of_several_deaths_at_once_find_each_other() {
    on_hosts(1, Network::Tcp, &[], |hosts| {
        let as_hosts = |rank: usize, command: &mut Command| _ = command.env("NCCL_HOSTID", rank.to_string());
        let mut job = Job::start_with(hosts, &["1"; 14].join(" "), "survive", as_hosts);
        job.wait_for_output("under way");
        // Stopped, they pass on no news of each other.
        let mut victims = [12, 9, 6, 3, 0].map(|rank| job.ranks.remove(rank));
        [Signal::STOP, Signal::KILL]
            .into_iter()
            .for_each(|signal| victims.iter_mut().for_each(|victim| victim.signal(signal)));
        job.success().iter().for_each(|output| assert_eq!(after("left: ", output), "9 ranks"));
    });
}

#[test]
fn a_rank_behind_a_firewall_is_named_long_before_the_deadline() {
    on_hosts(2, Network::Tcp, &[], |hosts| {
        for change in ["link add lan0 type bridge", "address add 10.77.0.99/32 dev lan0", "link set lan0 up"]
        {
            hosts.ip(2, change);
        }
        hosts.drop_packets(1, "10.77.0.99");
        let offer =
            |rank, command: &mut Command| _ = command.env("NCCL_SOCKET_IFNAME", ["eth0", "lan0"][rank]);
        for rank in Job::start_with(hosts, "1 2", "sum 8", offer).wait() {
            assert_error(&rank, &["rank 1 (", "out of reach", "10.77.0.99", "firewall"]);
        }
    });
}

#[test]
fn ranks_get_their_secret_from_a_file_and_one_with_another_is_told_how_to_share_it() {
    on_hosts(2, Network::Tcp, &[], |hosts| {
        let homes = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let start = |home_of: [usize; 2]| {
            Job::start_with(hosts, "1 2", "sum 8", |rank, command| {
                command.env("CONVOKE_SECRET", "").env("HOME", homes[home_of[rank]].path());
            })
        };
        start([0, 0]).success();
        let mut job = start([0, 1]);
        let stranger = job.ranks.remove(1).wait();
        assert_error(&stranger, &["rank 1 has another secret", "CONVOKE_SECRET", ".convoke_secret"]);
        assert!(job.ranks[0].status().is_none(), "a stranger can end the job");
    });
}

#[test]
fn a_rank_0_on_the_wrong_host_is_told_so_and_so_is_its_rival() {
    on_hosts(2, Network::Tcp, &[], |hosts| {
        let all_claim_0 = |_, command: &mut Command| _ = command.env("RANK", "0");
        for rank in Job::start_with(hosts, "1 2", "sum 8", all_claim_0).wait() {
            assert_error(&rank, &["rank 0 is claimed twice", "on host1", "on host2"]);
        }
        let impatient = |_, command: &mut Command| _ = command.env("CONVOKE_TIMEOUT", "4");
        let ended = Job::start_with(hosts, "2 1", "sum 8", impatient).wait();
        assert_error(&ended[0], &["rank 1 did not join", "10.77.0.1:29500", "runs on host2"]);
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
    let count = if matches!(hosts.network, Network::ThreadedTcp) { 2 * LARGE } else { 40_000 };
    let mut job =
        Job::start_with(hosts, layout, &format!("sum-for-ever {count}"), |_, rank| _ = rank.envs(deadline()));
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
