//! Jobs of judges on virtual time, in steps of a millisecond, which is also what a message takes.

use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::control::group::Card;
use crate::control::handshake::Secret;
use crate::control::tests::{all_reduce, assert_says, seeded};
use crate::error::ErrorKind;
use crate::number::DataType;

const CALLER_WAITS: Policy = Policy { defers_deaths: false, caller_waits: true };

struct Job {
    now: Instant,
    ranks: Vec<Rank>,
    /// From, to and what.
    in_flight: Vec<(usize, usize, News)>,
    sent: usize,
    warnings: Vec<String>,
}

struct Rank {
    judge: Judge,
    ticked: Instant,
    wait: Option<(usize, Wait)>,
    /// Whether the executor gets to run, and whether the service proxy does.
    beats: bool,
    runs: bool,
    error: Option<Error>,
    abandoned: bool,
}

fn groups(hosts: &[u64]) -> Vec<Group> {
    let card = |(rank, &host)| Card {
        host,
        process: rank as u64,
        hostname: format!("node{host}"),
        pid: 1000 + rank as u32,
        addresses: Vec::new(),
    };
    let cards: Vec<_> = hosts.iter().enumerate().map(card).collect();
    (0..hosts.len()).map(|rank| Group::new(rank, Secret::PUBLIC, &cards)).collect()
}

fn receive() -> Descriptor {
    Call::new(Collective::Transfer, 9, DataType::ALL[0]).descriptor(0)
}

impl Job {
    fn new(hosts: u64, each: u64, timeout: Option<u64>) -> Self {
        let now = Instant::now();
        let rank = |group| {
            let judge = Judge::new(Arc::new(group), timeout.map(Duration::from_secs));
            Rank { judge, ticked: now, wait: None, beats: true, runs: true, error: None, abandoned: false }
        };
        let hosts: Vec<_> = (0..hosts * each).map(|rank| rank / each).collect();
        let ranks = groups(&hosts).into_iter().map(rank).collect();
        Self { now, ranks, in_flight: Vec::new(), sent: 0, warnings: Vec::new() }
    }

    fn with(mut self, policy: Policy) -> Self {
        self.ranks.iter_mut().for_each(|rank| rank.judge.set_policy(policy));
        self
    }

    fn wait(&mut self, rank: usize, peer: usize, call: Descriptor) {
        self.ranks[rank].wait = Some((peer, Wait { beat: 1, ended: 0, call }));
    }

    /// Has each rank but `absent` wait for the next.
    fn stall(&mut self, absent: usize) {
        let ranks = self.ranks.len();
        (0..ranks)
            .filter(|&rank| rank != absent)
            .for_each(|rank| self.wait(rank, (rank + 1) % ranks, all_reduce(7, 4)));
    }

    fn kill(&mut self, rank: usize) {
        self.ranks[rank].runs = false;
        let neighbours = &self.ranks[rank].judge.group.neighbours;
        self.in_flight
            .extend(neighbours.iter().map(|&peer| (rank, peer, News::Gone(vec![(rank, Fate::Died)]))));
    }

    fn run(&mut self, milliseconds: u32) -> &mut Self {
        for _ in 0..milliseconds {
            self.now += Duration::from_millis(1);
            for (from, to, news) in std::mem::take(&mut self.in_flight) {
                self.ranks[to].judge.hear(self.now, from, news);
            }
            for (number, rank) in self.ranks.iter_mut().enumerate().filter(|(_, rank)| rank.runs) {
                rank.wait.iter_mut().for_each(|(_, wait)| wait.beat += u64::from(rank.beats));
                if self.now - rank.ticked >= rank.judge.period() {
                    rank.ticked = self.now;
                    rank.judge.tick(self.now, rank.wait.into_iter(), Vec::new(), Some(all_reduce(3, 3)));
                }
                while let Some(action) = rank.judge.next_action() {
                    match action {
                        Action::Send(to, news) => self.in_flight.push((number, to, news)),
                        Action::Fail(error) => rank.error = Some(error),
                        Action::Abandon => rank.abandoned = true,
                        Action::Warn(text) => self.warnings.push(text),
                        Action::Drained(..) | Action::Record(..) | Action::Search(_) => {}
                    }
                }
            }
            self.sent += self.in_flight.len();
        }
        self
    }

    #[track_caller]
    fn assert_healthy(&self) {
        self.ranks.iter().for_each(|rank| assert_eq!(rank.error, None));
    }

    #[track_caller]
    fn assert_failed(&self, kind: ErrorKind, words: &[&str]) {
        for rank in self.ranks.iter().filter(|rank| rank.runs) {
            assert_says(rank.error.as_ref().expect("a rank has not failed"), kind, words);
        }
    }
}

#[test]
fn a_death_fails_idle_ranks_after_the_grace_and_only_its_host_abandons() {
    let mut job = Job::new(8, 4, None);
    job.kill(0);
    job.run(35).assert_healthy();
    job.run(20).assert_failed(ErrorKind::Remote, &["rank 0 (process 1000 on node0) died"]);
    assert!(job.ranks.iter().enumerate().all(|(number, rank)| rank.abandoned == (1..4).contains(&number)));
}

#[test]
fn a_death_ends_a_stuck_wait_without_the_grace() {
    let mut job = Job::new(1, 3, None);
    job.wait(0, 2, all_reduce(1, 0));
    job.run(100).kill(2);
    job.run(16).assert_failed(ErrorKind::Remote, &["rank 2"]);
}

#[test]
fn a_departure_is_an_error_only_once_a_wait_has_looked_again() {
    let mut job = Job::new(1, 3, None);
    job.wait(0, 2, all_reduce(9, 0));
    job.run(100).ranks[0].beats = false;
    job.ranks[2].judge.leave(Departure::Destroyed);
    job.run(5000).assert_healthy();
    job.ranks[0].beats = true;
    job.run(70).assert_failed(ErrorKind::Remote, &["rank 2", "destroyed", "count 9"]);
    assert!(!job.ranks[0].abandoned);
}

#[test]
fn a_failed_rank_abandons_a_peer_that_aborted_once_that_peers_link_has_ended() {
    let mut job = Job::new(1, 2, None);
    job.wait(0, 1, all_reduce(9, 0));
    job.ranks[1].judge.leave(Departure::Aborted);
    assert!(!job.run(5000).ranks[0].abandoned);
    job.kill(1);
    assert!(job.run(3100).ranks[0].abandoned);
}

#[test]
fn data_from_a_departed_rank_of_another_host_is_waited_for() {
    for need in [None, Some(Need::Unknown), Some(Need::Certain)] {
        let mut job = Job::new(2, 1, None);
        job.ranks[1].judge.leave(Departure::Exited);
        job.run(3000).wait(0, 1, all_reduce(1, 0));
        job.run(1000).assert_healthy();
        if let Some(need) = need {
            job.ranks[0].judge.severed(job.now, 1, "reset".into(), need);
        }
        if need != Some(Need::Certain) {
            job.run(900).assert_healthy();
        }
        job.run(if need == Some(Need::Certain) { 20 } else { 200 })
            .assert_failed(ErrorKind::Remote, &["rank 1", "exited"]);
    }
}

#[test]
fn a_severed_connection_is_an_error_unless_news_explains_it() {
    let mut job = Job::new(3, 1, None);
    job.ranks[0].judge.severed(job.now, 1, "reset".into(), Need::Unknown);
    job.run(450).assert_healthy();
    job.run(110).assert_failed(ErrorKind::Remote, &["lost the connection to rank 1"]);

    let mut job = Job::new(3, 1, None);
    job.ranks[0].judge.severed(job.now, 1, "reset".into(), Need::Unknown);
    job.run(300).ranks[1].judge.leave(Departure::Destroyed);
    job.run(2000).assert_healthy();
}

#[test]
fn different_calls_that_never_meet_are_found_however_late_the_second_comes() {
    let mut job = Job::new(4, 2, None);
    job.wait(6, 1, all_reduce(7, 4));
    job.run(5000).wait(1, 6, all_reduce(1048576, 4));
    job.run(300)
        .assert_failed(ErrorKind::Mismatch, &["rank 1 called all_reduce(count 1048576", "rank 6 called"]);
}

#[test]
fn transfers_and_other_sequence_numbers_are_no_mismatch() {
    let mut job = Job::new(1, 4, None);
    job.wait(0, 3, all_reduce(7, 4));
    job.wait(1, 3, all_reduce(8, 5));
    job.wait(2, 3, Call::new(Collective::Transfer, 9, DataType::ALL[0]).descriptor(4));
    job.run(2000).assert_healthy();
}

#[test]
fn the_deadline_names_the_rank_behind_a_chain_of_waits_and_folds_the_rest() {
    let mut job = Job::new(2, 3, Some(3));
    job.stall(4);
    job.run(2990).assert_healthy();
    job.run(100).assert_failed(
        ErrorKind::Timeout,
        &[
            "rank 4 has not arrived after 3 s",
            "\n  rank 4: not waiting, last call all_reduce(count 3",
            "\n  ranks 0-3, 5: waiting in all_reduce(count 7",
            "[node0: process 1000, 1001, 1002; node1: process 1003, 1005]",
        ],
    );
}

#[test]
fn a_stopped_rank_is_named_with_few_messages_when_all_time_out_together() {
    let mut job = Job::new(16, 4, Some(1));
    job.stall(0);
    job.ranks[0].runs = false;
    job.run(1700).assert_failed(ErrorKind::Timeout, &["rank 0 has not arrived", "rank 0: no answer"]);
    let links: usize = job.ranks.iter().map(|rank| rank.judge.group.neighbours.len()).sum();
    assert!(job.sent < 10 * links, "{} messages over {links} links", job.sent);
}

#[test]
fn a_stall_is_one_warning_with_or_without_a_deadline() {
    for timeout in [None, Some(1800)] {
        let mut job = Job::new(2, 2, timeout);
        job.stall(2);
        assert!(job.run(59_000).warnings.is_empty());
        job.run(70_000).assert_healthy();
        let warnings = &job.warnings;
        assert!(matches!(&warnings[..], [text] if text.starts_with("rank 2 has not")), "{warnings:?}");
    }
}

#[test]
fn a_deferred_death_is_an_error_only_for_a_call_that_needs_the_rank() {
    let mut job = Job::new(1, 3, None).with(Policy { defers_deaths: true, caller_waits: false });
    job.kill(2);
    job.wait(0, 1, all_reduce(1, 0));
    job.run(5000).assert_healthy();
    job.wait(1, 2, all_reduce(1, 0));
    job.run(70).assert_failed(ErrorKind::Remote, &["rank 2", "died"]);
    assert!(job.ranks[0].abandoned);
}

#[test]
fn a_callers_deadline_replaces_the_communicators() {
    let mut job = Job::new(2, 2, Some(1)).with(CALLER_WAITS);
    job.stall(3);
    job.run(5000).assert_healthy();
    job.ranks[1].judge.expire(job.now, Duration::from_millis(4500));
    job.run(200).assert_failed(ErrorKind::Timeout, &["rank 3 has not arrived after 4.5 s"]);
}

#[test]
fn a_receive_counts_only_while_somebody_waits_for_it() {
    let mut job = Job::new(1, 3, None).with(CALLER_WAITS);
    job.wait(0, 1, receive());
    assert!(job.run(61_000).warnings.is_empty());
    job.ranks[0].judge.note_waiter(Some(1), true);
    assert_eq!(job.run(61_000).warnings.len(), 1);
    job.ranks[0].judge.note_waiter(Some(1), false);
    job.ranks[1].judge.leave(Departure::Exited);
    job.run(1000).assert_healthy();
    job.ranks[0].judge.note_waiter(Some(1), true);
    job.run(200).assert_failed(ErrorKind::Remote, &["rank 1", "exited"]);
}

#[test]
fn a_collectives_own_receive_always_counts() {
    let mut job = Job::new(1, 3, None).with(CALLER_WAITS);
    let [count, word] = receive();
    job.wait(0, 1, [count, word | crate::call::IN_COLLECTIVE]);
    job.ranks[1].judge.leave(Departure::Exited);
    job.run(200).assert_failed(ErrorKind::Remote, &["rank 1", "exited"]);
}

#[test]
fn a_receive_from_any_rank_fails_once_all_have_gone() {
    let mut job = Job::new(1, 3, None).with(CALLER_WAITS);
    job.wait(0, 1, receive());
    job.ranks[0].judge.note_waiter(None, true);
    job.ranks[1].judge.leave(Departure::Exited);
    job.run(1000).assert_healthy();
    job.ranks[2].judge.leave(Departure::Exited);
    job.run(200).assert_failed(ErrorKind::Remote, &["rank 1", "exited"]);
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn links_are_few_and_mutual_and_outlast_any_host(hosts in vec(0..6_u64, 2..60), lost in 0..6_u64) {
        let groups = groups(&hosts);
        for group in &groups {
            let far = group.neighbours.iter().filter(|&&peer| !group.is_near(peer)).count();
            prop_assert!(far <= 2 * hosts.len().next_power_of_two().ilog2() as usize);
            let is_mutual = |&peer: &usize| peer != group.rank && groups[peer].is_neighbour(group.rank);
            prop_assert!(group.neighbours.iter().all(is_mutual));
        }
        let mut unreached: Vec<_> = (0..hosts.len()).filter(|&rank| hosts[rank] != lost).collect();
        let mut frontier = Vec::from_iter(unreached.pop());
        while let Some(rank) = frontier.pop() {
            frontier.extend(unreached.extract_if(.., |peer| groups[rank].is_neighbour(*peer)));
        }
        prop_assert!(unreached.is_empty());
    }

    #[test]
    fn garbled_news_causes_no_panic_and_no_endless_flood(
        messages in vec(vec(prop_oneof![6 => 0..6_u8, 1 => any::<u8>()], 24), 40),
    ) {
        let mut job = Job::new(2, 2, Some(1));
        job.stall(3);
        for news in messages.iter().filter_map(|bytes| postcard::from_bytes::<News>(bytes).ok()) {
            job.in_flight.push((1, 0, news));
            job.run(30);
        }
        prop_assert!(job.run(4000).in_flight.is_empty());
    }
}
