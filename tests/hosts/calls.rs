//! Calls that succeed: every collective, on layouts and networks of every kind.

use std::fs;
use std::net::TcpListener;
use std::process::Command;
use std::time::{Duration, Instant};

use crate::hosts::{Hosts, Network, alone, on_hosts};
use crate::job::{self, Job, after};
use crate::rank::LARGE;
use crate::support::{self, Process};

on_every_network!(
    every_call_is_right_with_uneven_hosts_in_any_order,
    every_call_is_right_with_gpu_and_host_ranks_together,
    every_call_is_right_between_gpus_with_a_small_host_among_them,
    a_split_keeps_the_network_and_outlives_its_parent,
    all_ranks_get_the_same_bits_and_on_request_those_of_one_host,
    hosts_may_have_ipv6_only,
    a_bridge_with_the_same_address_on_every_host_is_passed_over,
);

fn every_call_is_right_with_uneven_hosts_in_any_order(network: Network) {
    on_hosts(3, network, &[], |hosts| run_across(hosts, "1 2 1 3 2 1", "everything"));
}

fn every_call_is_right_with_gpu_and_host_ranks_together(network: Network) {
    on_hosts(3, network, &[], |hosts| run_across(hosts, "1g 2 2g 3g", "everything"));
}

fn every_call_is_right_between_gpus_with_a_small_host_among_them(network: Network) {
    on_hosts(2, network, &[], |hosts| run_across(hosts, "1g 2g 1g", "everything"));
}

#[test]
fn copy_proxies_start_for_large_calls_alone_and_stay_few() {
    on_hosts(2, Network::ThreadedTcp, &[], |hosts| {
        let copy_proxies = || {
            let threads = Process::run(Command::new("sh").args(["-c", "cat /proc/*/task/*/comm"])).output;
            threads.lines().filter(|name| *name == "convoke-copy").count()
        };
        for (port, layout) in (29500..).zip(["1 2", "1g 2g"]) {
            for (count, is_large) in [(1000, false), (8 * LARGE, true)] {
                let place = |_, rank: &mut Command| {
                    _ = rank.env("NCCL_COMM_ID", format!("host1:{}", port + 2 * usize::from(is_large)))
                };
                let mut job = Job::start_with(hosts, layout, &format!("sum-for-ever {count}"), place);
                job.wait_for_output("under way");
                let expected = if is_large { 2..=14 } else { 0..=0 };
                assert!(expected.contains(&copy_proxies()), "{layout}, {count}: {}", copy_proxies());
                drop(job);
                support::wait_until("the ranks have ended", || copy_proxies() == 0);
            }
        }
    });
}

fn a_split_keeps_the_network_and_outlives_its_parent(network: Network) {
    on_hosts(2, network, &[], |hosts| run_across(hosts, "1 1 2 2", "split"));
}

fn hosts_may_have_ipv6_only(network: Network) {
    on_hosts(3, network, &["--ipv6"], |hosts| run_across(hosts, "1 2 3g", &format!("sum {LARGE}")));
}

fn a_bridge_with_the_same_address_on_every_host_is_passed_over(network: Network) {
    on_hosts(3, network, &["--bridge", "docker0"], |hosts| {
        run_across(hosts, "1 2 2 3", &format!("sum {LARGE}"))
    });
}

#[test]
fn such_a_bridge_is_passed_over_whatever_its_name() {
    on_hosts(3, Network::Tcp, &["--bridge", "lan0"], |hosts| {
        run_across(hosts, "1 2 2 3", &format!("sum {LARGE}"))
    });
}

#[test]
fn interfaces_without_a_carrier_do_not_crowd_out_a_live_one() {
    on_hosts(2, Network::Tcp, &[], |hosts| {
        for (host, number) in [1, 2].into_iter().flat_map(|host| (0..8).map(move |number| (host, number))) {
            // The other end of each stays down. Their names would put them first.
            hosts.ip(host, &format!("link add ib{number} type veth peer name down{number}"));
            hosts.ip(host, &format!("address add 10.88.{number}.{host}/24 dev ib{number}"));
            hosts.ip(host, &format!("link set ib{number} up"));
        }
        run_across(hosts, "1 2", &format!("sum {LARGE}"));
    });
}

#[test]
fn traffic_between_hosts_does_not_grow_with_the_ranks_of_a_host() {
    on_hosts(2, Network::Tcp, &[], |hosts| {
        for layout in ["1 2", "1 1 1 1 2 2 2 2"] {
            let sent = hosts.traffic(|| drop(Job::start(hosts, layout, &format!("sum {LARGE}")).success()));
            assert!(sent.iter().all(|bytes| (4 * LARGE..5 * LARGE).contains(bytes)), "{layout}: {sent:?}");
        }
    });
}

#[test]
fn connections_avoid_bbr_unless_their_route_asks_for_it() {
    on_hosts(2, Network::Tcp, &[], |hosts| {
        let assert_all_use = |algorithm| {
            let mut job = Job::start(hosts, "1 2", "sum-for-ever 8");
            job.wait_for_output("under way");
            for host in [1, 2] {
                let mut ss = hosts.on(host, Command::new("ss").args(["-HOtni", "state", "established"]));
                let list = Process::run(&mut ss).success();
                let uses = |line: &str| line.split_whitespace().any(|word| word == algorithm);
                assert!(!list.is_empty() && list.lines().all(uses), "expected {algorithm} in:\n{list}");
            }
        };
        let default = fs::read_to_string("/proc/sys/net/ipv4/tcp_congestion_control").unwrap();
        let default = default.trim();
        assert_all_use(if default.starts_with("bbr") { "reno" } else { default });
        for (host, peer) in [(1, 2), (2, 1)] {
            hosts.ip(host, &format!("route add 10.77.0.{peer} dev eth0 congctl {default}"));
        }
        assert_all_use(default);
    });
}

fn all_ranks_get_the_same_bits_and_on_request_those_of_one_host(network: Network) {
    on_hosts(3, network, &[], |hosts| {
        let run = |layout, reproducible| {
            let job = Job::start_with(hosts, layout, "sum-floats", |_, rank| {
                _ = rank.env("CONVOKE_REPRODUCIBLE", reproducible)
            });
            let outputs = job.success();
            let digests: Vec<_> = outputs.iter().map(|output| after("digest: ", output)).collect();
            assert!(digests.iter().all(|digest| *digest == digests[0]), "{layout}: {digests:?}");
            (digests[0].to_owned(), outputs)
        };
        let (on_one_host, _) = run("1 1 1 1 1", "0");
        for (reproducible, is_same) in [("0", false), ("1", true)] {
            let (digest, outputs) = run("1 2 3g 2 1", reproducible);
            network.assert_used(&outputs[0]);
            assert_eq!(digest == on_one_host, is_same, "with CONVOKE_REPRODUCIBLE={reproducible}");
        }
    });
}

#[test]
fn ranks_meet_beside_torchruns_store_though_rank_0_comes_last() {
    on_hosts(1, Network::Tcp, &[], |hosts| {
        let _store = TcpListener::bind("0.0.0.0:29500").unwrap();
        let start = |rank, command: &mut Command| {
            job::place(command, rank, 2);
            command.env_remove("NCCL_COMM_ID");
            Process::start(command.env("MASTER_ADDR", "switch").env("MASTER_PORT", "29500"))
        };
        let early = start(1, &mut hosts.on(1, &support::this_test("sum 8")));
        let listeners = || Process::run(&mut hosts.on(1, Command::new("ss").arg("-Htln"))).success();
        support::wait_until("rank 1 has started", || !listeners().is_empty());
        let ranks = vec![start(0, &mut support::this_test("sum 8")), early];
        Job { ranks }.success().iter().for_each(|output| Network::Tcp.assert_used(output));
    });
}

#[test]
fn a_job_of_256_processes_on_16_hosts_starts_and_sums() {
    alone(|| {
        let start = |rank: usize| {
            let mut command = support::this_test("sum 1024");
            job::place(&mut command, rank, 256);
            Process::start(
                command.env("NCCL_COMM_ID", "localhost:29500").env("NCCL_HOSTID", (rank / 16).to_string()),
            )
        };
        let since = Instant::now();
        Network::Tcp.assert_used(&Job { ranks: (0..256).map(start).collect() }.success()[0]);
        let took = since.elapsed();
        support::report(format_args!("took {took:.1?}"));
        assert!(cfg!(debug_assertions) || took < Duration::from_secs(10), "an optimised build promises 10 s");
    });
}

/// Runs a job in which every host has to send at least half of `LARGE` elements.
fn run_across(hosts: &Hosts, layout: &str, part: &str) {
    let job = || {
        Job::start(hosts, layout, part).success().iter().for_each(|output| hosts.network.assert_used(output))
    };
    let sent = hosts.traffic(job);
    assert!(sent.iter().all(|&bytes| bytes > 2 * LARGE), "{sent:?}");
}
