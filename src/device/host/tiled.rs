//! Every type and operator, in portable code that each tier compiles for its own vectors.
//!
//! A tile of accumulators stays in the L1 cache while the sources pass over it one at a time. Each pass
//! is a loop simple enough for the compiler to vectorise, and types, operators and finishes add to the
//! amount of code where fusing them would multiply it.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::slice;

use super::element::{Accumulator, Bf16, Element, F8E4M3, F8E5M2, F16, Integer};
use super::store::{Spread, Targets};
use super::{Finish, Job};
use crate::number::{DataType, Op};

const TILE_BYTES: usize = 2048;

#[repr(C, align(64))]
struct Tile([u8; TILE_BYTES]);

/// # Safety
///
/// As for [`super::reduce`], on a CPU that can run `spread`.
#[inline(always)]
pub(super) unsafe fn reduce(job: &Job, sources: &[*const u8], targets: &Targets, len: usize, spread: Spread) {
    let size = job.data_type.size();
    let wide_size = if job.data_type.is_integer() { size } else { size.max(size_of::<f32>()) };
    let step = TILE_BYTES / wide_size * size;
    let targets = &targets.of_elements(size);
    let mut tiles = MaybeUninit::<[Tile; 2]>::uninit();
    let tiles = tiles.as_mut_ptr().cast::<Tile>();

    // The first tile ends at `head`, so that no cache line is shared between two.
    let mut range = 0..len.min(if targets.head == 0 { step } else { targets.head });
    while !range.is_empty() {
        let pass = Pass { job, sources, range: range.clone(), tiles };
        // SAFETY: the range is within the buffers, its accumulators fit a tile, and the type is the
        // job's. The result is in a tile, so it overlaps no target.
        unsafe {
            let result = match job.data_type {
                DataType::I8 => pass.integers::<i8>(),
                DataType::U8 => pass.integers::<u8>(),
                DataType::I32 => pass.integers::<i32>(),
                DataType::U32 => pass.integers::<u32>(),
                DataType::I64 => pass.integers::<i64>(),
                DataType::U64 => pass.integers::<u64>(),
                DataType::F16 => pass.floats::<F16>(),
                DataType::F32 => pass.floats::<f32>(),
                DataType::F64 => pass.floats::<f64>(),
                DataType::Bf16 => pass.floats::<Bf16>(),
                DataType::F8E4M3 => pass.floats::<F8E4M3>(),
                DataType::F8E5M2 => pass.floats::<F8E5M2>(),
            };
            spread(result, targets, range.clone());
        }
        range = range.end..len.min(range.end + step);
    }
}

/// The work on one range of the sources.
///
/// Its unsafe methods share one contract: the sources are readable in `range`, which holds whole
/// elements of type `E`, and no more of them than a tile has accumulators for.
struct Pass<'a> {
    job: &'a Job,
    sources: &'a [*const u8],
    range: Range<usize>,
    /// Two tiles of scratch space: the accumulators, and the result if that has a narrower type.
    tiles: *mut Tile,
}

impl Pass<'_> {
    /// Returns the address of the result.
    #[inline(always)]
    unsafe fn integers<E: Integer>(&self) -> *const u8 {
        // SAFETY: the contract is the same.
        unsafe {
            let tile = self.start::<E>();
            match self.job.op {
                Op::And => self.fold::<E>(tile, |acc, x| acc & x),
                Op::Or => self.fold::<E>(tile, |acc, x| acc | x),
                Op::Xor => self.fold::<E>(tile, |acc, x| acc ^ x),
                _ => self.fold_arithmetic::<E>(tile),
            }
            self.finish::<E>(tile)
        }
    }

    /// Returns the address of the result.
    #[inline(always)]
    unsafe fn floats<E: Element>(&self) -> *const u8 {
        // SAFETY: the contract is the same.
        unsafe {
            let tile = self.start::<E>();
            self.fold_arithmetic::<E>(tile);
            self.finish::<E>(tile)
        }
    }

    /// Widens the first source into the first tile. Call it once.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "the tile is behind a raw pointer")]
    unsafe fn start<E: Element>(&self) -> &mut [E::Wide] {
        let (tile, count) = (self.tiles.cast::<E::Wide>(), self.range.len() / size_of::<E>());
        let source = self.sources[0].wrapping_add(self.range.start).cast::<E>();
        // SAFETY: source and tile hold `count` elements, and the slice covers what the loop wrote.
        unsafe {
            for i in 0..count {
                tile.add(i).write(source.add(i).read_unaligned().widen());
            }
            slice::from_raw_parts_mut(tile, count)
        }
    }

    #[inline(always)]
    unsafe fn fold_arithmetic<E: Element>(&self, tile: &mut [E::Wide]) {
        // SAFETY: the contract is the same.
        unsafe {
            match self.job.op {
                Op::Sum | Op::Avg => self.fold::<E>(tile, Accumulator::plus),
                Op::Prod => self.fold::<E>(tile, Accumulator::times),
                Op::Max => self.fold::<E>(tile, |acc, x| if x > acc || x.is_nan() { x } else { acc }),
                Op::Min => self.fold::<E>(tile, |acc, x| if x < acc || x.is_nan() { x } else { acc }),
                Op::And | Op::Or | Op::Xor => unreachable!("a call's operator accepts its type"),
            }
        }
    }

    /// Combines every source after the first into `tile`.
    #[inline(always)]
    unsafe fn fold<E: Element>(&self, tile: &mut [E::Wide], op: impl Fn(E::Wide, E::Wide) -> E::Wide) {
        for source in &self.sources[1..] {
            let source = source.wrapping_add(self.range.start).cast::<E>();
            for (i, acc) in tile.iter_mut().enumerate() {
                // SAFETY: `range` holds an element for each accumulator.
                *acc = op(*acc, unsafe { source.add(i).read_unaligned() }.widen());
            }
        }
    }

    /// Applies the job's finish, rounds, and returns the address of the result.
    #[inline(always)]
    unsafe fn finish<E: Element>(&self, tile: &mut [E::Wide]) -> *const u8 {
        match self.job.finish {
            Finish::None => {}
            Finish::Divide(divisor) => {
                for acc in &mut *tile {
                    *acc = acc.over(divisor);
                }
            }
            Finish::Scale(factor) => {
                let factor = E::scalar(factor);
                for acc in &mut *tile {
                    *acc = acc.times(factor);
                }
            }
        }
        if size_of::<E>() == size_of::<E::Wide>() {
            return tile.as_ptr().cast();
        }
        let result = self.tiles.wrapping_add(1).cast::<E>();
        for (i, &acc) in tile.iter().enumerate() {
            // SAFETY: the second tile is as large as the first, and its elements are smaller.
            unsafe { result.add(i).write(E::narrow(acc)) };
        }
        result.cast()
    }
}
