//! Every algorithm passes the verifier, for every collective that it serves.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::{call, cluster, collectives, placed, slots, verified};
use crate::algorithms::Algorithm::{self, *};
use crate::algorithms::{Choice, Engine, Mapping, Topology, choose};
use crate::call::{Call, Collective};
use crate::schedule::{Place, Schedule, Step, Wire};

fn algorithms_for_one_host(collective: Collective) -> Vec<Choice> {
    let mapped = |algorithm| Choice { algorithm, wire: Wire::Mapped };
    match collective {
        Collective::AllReduce | Collective::Reduce => vec![slots(OneShot), slots(TwoShot), mapped(Share)],
        Collective::ReduceScatter => vec![slots(OneShot), mapped(Share)],
        Collective::Broadcast => {
            vec![slots(OneShot), slots(TwoShot), mapped(Share), mapped(Push), mapped(Pull)]
        }
        Collective::Barrier | Collective::AllToAllUneven => vec![slots(OneShot)],
        _ => vec![slots(OneShot), mapped(Push), mapped(Pull)],
    }
}

fn algorithms_for_several_hosts(collective: Collective) -> &'static [Algorithm] {
    match collective {
        Collective::AllReduce => &[Doubling, Circulant, Ring],
        Collective::AllGather | Collective::ReduceScatter => &[Circulant, Ring],
        Collective::Broadcast | Collective::Reduce => &[Tree, Circulant, Ring],
        Collective::Barrier | Collective::AllToAllUneven => &[Doubling],
        _ => &[Transfers],
    }
}

/// `plain`, with such of these fields as its collective has.
pub(super) fn varied(plain: Call, root: usize, premultiplied: bool, biased: bool) -> Call {
    Call {
        root: if plain.collective.has_root() { root } else { 0 },
        premultiplied: premultiplied && plain.collective.reduces(),
        biased: biased && plain.collective.reduces(),
        ..plain
    }
}

fn steps(schedules: &[Schedule]) -> impl Iterator<Item = &Step> {
    schedules.iter().flat_map(|schedule| &schedule.rounds).flat_map(|round| &round.steps)
}

fn allows(mapping: Mapping, step: &Step) -> bool {
    let is_own = |place: &Place| !matches!(place, Place::PeerInput { .. } | Place::PeerOutput { .. });
    let (reads_own, writes_own) = (step.sources.iter().all(is_own), step.targets.iter().all(is_own));
    match mapping {
        Mapping::None => reads_own && writes_own,
        Mapping::Copy => {
            let places = (&step.sources[..], &step.targets[..]);
            (reads_own && writes_own) || matches!(places, ([Place::PeerInput { .. }], [Place::Output(_)]))
        }
        Mapping::Write => reads_own,
        Mapping::Full => true,
    }
}

#[test]
fn direct_algorithms_are_sound_for_every_root() {
    for ranks in 1..=9 {
        let topology = cluster(1, ranks);
        for collective in collectives() {
            for choice in algorithms_for_one_host(collective) {
                for root in 0..if collective.has_root() { ranks } else { 1 } {
                    let plain = Call { root, ..call(collective, 1) };
                    verified(&topology, choice, &plain);
                    if collective.reduces() && choice.wire != Wire::Mapped {
                        verified(&topology, choice, &varied(plain, root, true, true));
                    }
                }
            }
        }
    }
}

#[test]
fn every_number_of_hosts_is_sound_and_asks_for_no_more_room_than_it_uses() {
    for hosts in 2..=34 {
        let topology = cluster(hosts, 1 + hosts % 2);
        for collective in collectives() {
            for &algorithm in algorithms_for_several_hosts(collective) {
                let call = varied(call(collective, 1), hosts - 1, false, false);
                let schedules = verified(&topology, slots(algorithm), &call);

                let (mut width, mut scratch) = (1, 0);
                for &target in steps(&schedules).flat_map(|step| &step.targets) {
                    match target {
                        Place::Fifo { position, .. } => width = width.max(position + 1),
                        Place::Scratch(index) => scratch = scratch.max(index + 1),
                        _ => {}
                    }
                }
                let layout = schedules[0].layout;
                assert_eq!(
                    (layout.width, layout.scratch),
                    (width, scratch),
                    "{call}, {algorithm:?}, {hosts} hosts"
                );
            }
        }
    }
}

/// Up to 12 hosts of unequal sizes, with their ranks in any order.
fn layouts() -> impl Strategy<Value = Vec<usize>> {
    (1..=3usize, vec(0..=3usize, 2..=12))
        .prop_map(|(least, extras)| {
            extras.iter().enumerate().flat_map(|(host, extra)| vec![host; least + extra]).collect::<Vec<_>>()
        })
        .prop_shuffle()
}

pub(super) fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn algorithms_for_several_hosts_are_sound_on_any_layout(
        host_of in layouts(),
        collective in select(collectives().collect::<Vec<_>>()),
        (root, premultiplied, biased) in any::<(usize, bool, bool)>(),
    ) {
        let topology = placed(host_of);
        let call = varied(call(collective, 1), root % topology.ranks(), premultiplied, biased);
        for &algorithm in algorithms_for_several_hosts(collective) {
            verified(&topology, slots(algorithm), &call);
        }
    }

    #[test]
    fn whatever_is_chosen_is_sound_and_possible_for_the_ranks(
        host_of in prop_oneof![3 => vec(Just(0), 1..=9), 1 => layouts()],
        engine in select(vec![Engine::Host, Engine::Gpu, Engine::Mixed]),
        mapping in select(vec![Mapping::None, Mapping::Copy, Mapping::Write, Mapping::Full]),
        (reproducible, root, premultiplied, biased) in any::<(bool, usize, bool, bool)>(),
        bytes in (0..36u32).prop_map(|bits| (1 << bits) - 1),
    ) {
        let topology = Topology::new(host_of, engine, mapping, reproducible);
        for collective in collectives() {
            let call = varied(call(collective, bytes), root % topology.ranks(), premultiplied, biased);
            let choice = choose(&topology, &call);
            prop_assert!(choice.wire == Wire::Slots || (topology.hosts() == 1 && engine != Engine::Mixed));
            prop_assert!(choice.wire != Wire::Mapped || mapping != Mapping::None);
            prop_assert!(steps(&verified(&topology, choice, &call)).all(|step| allows(mapping, step)));
        }
    }
}
