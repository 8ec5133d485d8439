//! When a rank that does not answer counts as lost, and when as late.

use std::cell::RefCell;
use std::net::TcpListener;

use tokio::time::{sleep, timeout};

use super::*;
use crate::control::dial::{History, Miss};
use crate::control::group::Group;
use crate::control::message::Fate;
use crate::control::service::Service;

fn miss(letter: char) -> Miss {
    match letter {
        'a' => Miss::Again(String::new()),
        'r' => Miss::Refused(String::new()),
        's' => Miss::Silent(String::new()),
        _ => Miss::Unknown,
    }
}

/// Rank 0's view of two hosts, of which the other is at `addresses`.
fn pair(addresses: &[Address]) -> Arc<Group> {
    let card = |host| Card { host, process: 0, hostname: String::new(), pid: 0, addresses: addresses.into() };
    Arc::new(Group::new(0, Secret::random().unwrap(), &[0, 1].map(card)))
}

#[test]
fn a_silence_counts_after_another_unanswered_call_unless_the_callee_seems_stopped() {
    let counts = |misses: &str| {
        let mut history = History::default();
        misses.chars().any(|letter| matches!(history.weigh(miss(letter)), Miss::Silent(_)))
    };
    for misses in ["ss", "uss", "as", "aauss"] {
        assert!(counts(misses), "{misses}");
    }
    for misses in ["s", "sus", "aus", "aasss"] {
        assert!(!counts(misses), "{misses}");
    }
}

#[test]
fn a_refusal_is_forgotten_once_the_peer_answers() {
    let is_reached = |misses: &str| {
        let letters = RefCell::new(misses.chars());
        let attempt = || async {
            sleep(Duration::from_millis(250)).await;
            letters.borrow_mut().next().map(miss).map_or(Ok(()), Err)
        };
        Service::get().unwrap().runtime().block_on(link::persist(&pair(&[]), 1, attempt)).is_ok()
    };
    assert_eq!(["rr", "rur"].map(is_reached), [false, true]);
}

#[test]
fn a_silent_rank_is_lost_to_a_child_if_it_has_exited_but_not_if_it_has_aborted() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let group = pair(&[Address::Tcp(silent.local_addr().unwrap())]);
    let lost = in_threads(2, |case| {
        let [parent, child] = [(); 2].map(|()| (group.clone(), Health::new(0, 2).unwrap()));
        parent.1.mailbox().fates.insert(1, Fate::Left([Departure::Exited, Departure::Aborted][case]));
        let watch = inherit::losses(parent, vec![0, 1], child.clone());
        let _ = Service::get()
            .unwrap()
            .runtime()
            .block_on(async { timeout(Duration::from_secs(5), watch).await });
        child.1.check().err().and_then(|error| error.lost_rank())
    });
    assert_eq!(lost, [Some(1), None]);
}
