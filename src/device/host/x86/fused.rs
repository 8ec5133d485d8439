//! Sums of `f32`, `bf16` and `f16`, which are most of the work: from the sources to the targets
//! without leaving the registers.
//!
//! There are no closures here. They would not inherit the tier's features, and its intrinsics would
//! become calls.

use std::ops::Range;
use std::ptr;

use super::lanes::{Lanes, One, Vector};
use crate::device::host::Finish;
use crate::device::host::element::Element;
use crate::device::host::store::Targets;

/// Independent additions in flight. It also makes every store to a target whole cache lines.
const UNROLL: usize = 4;

/// Sums with `Wide` lanes, and with `Edge` lanes before the first block and after the last.
///
/// # Safety
///
/// As for [`reduce`](crate::device::host::reduce), on a CPU that has both kinds of lanes.
#[inline(always)]
pub(super) unsafe fn sum<Wide: Lanes, Edge: Lanes>(
    finish: Finish,
    sources: &[*const u8],
    targets: &Targets,
    len: usize,
) {
    let targets = &targets.of_elements(size_of::<Wide::Element>());
    let block = size_of::<[Wide::Packed; UNROLL]>();
    let mut at = targets.head;
    // SAFETY: the three parts tile the buffers, and the blocks start a multiple of 16 away from `head`.
    unsafe {
        edge::<Edge>(finish, sources, targets, 0..at);
        while len - at >= block {
            targets.put(at, sum_block::<Wide, UNROLL>(finish, sources, at), ptr::null());
            at += block;
        }
        edge::<Edge>(finish, sources, targets, at..len);
    }
}

/// # Safety
///
/// As for [`sum`], with `range` whole elements within the buffers.
#[inline(always)]
unsafe fn edge<L: Lanes>(finish: Finish, sources: &[*const u8], targets: &Targets, range: Range<usize>) {
    let mut at = range.start;
    // SAFETY: each loop checks that what it handles ends within the range.
    unsafe {
        while range.end - at >= size_of::<L::Packed>() {
            targets.put_cached(at, sum_block::<L, 1>(finish, sources, at)[0]);
            at += size_of::<L::Packed>();
        }
        while at < range.end {
            targets.put_cached(at, sum_block::<One<L::Element>, 1>(finish, sources, at)[0]);
            at += size_of::<L::Element>();
        }
    }
}

/// # Safety
///
/// Every source has `N` packs at the offset `at`, and the CPU has the lanes.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "an iterator would keep the block out of registers")]
unsafe fn sum_block<L: Lanes, const N: usize>(
    finish: Finish,
    sources: &[*const u8],
    at: usize,
) -> [L::Packed; N] {
    // SAFETY: the loads are of those packs, and all else needs only the lanes.
    unsafe {
        let mut acc = [L::Wide::splat(0.0); N];
        for i in 0..N {
            acc[i] = L::widen(sources[0].add(at).cast::<L::Packed>().add(i).read_unaligned());
        }
        for source in &sources[1..] {
            for i in 0..N {
                acc[i] = acc[i].add(L::widen(source.add(at).cast::<L::Packed>().add(i).read_unaligned()));
            }
        }
        match finish {
            Finish::None => {}
            // The reciprocal of a power of two is exact, so the product is the quotient, only sooner.
            Finish::Divide(divisor) if divisor.is_power_of_two() => scale(&mut acc, 1.0 / divisor as f32),
            Finish::Divide(divisor) => {
                for i in 0..N {
                    acc[i] = acc[i].div(L::Wide::splat(divisor as f32));
                }
            }
            Finish::Scale(factor) => scale(&mut acc, L::Element::scalar(factor)),
        }
        let mut block = [L::narrow(acc[0]); N];
        for i in 1..N {
            block[i] = L::narrow(acc[i]);
        }
        block
    }
}

/// # Safety
///
/// The CPU has `V`.
#[inline(always)]
unsafe fn scale<V: Vector, const N: usize>(acc: &mut [V; N], factor: f32) {
    for acc in acc {
        // SAFETY: the caller's promise.
        *acc = unsafe { acc.mul(V::splat(factor)) };
    }
}
