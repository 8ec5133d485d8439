//! The AVX2 and AVX-512 tiers: the functions into which the generic code is compiled for each.
//!
//! Each has the contract of the generic function that it calls, and needs a CPU with its features.

mod fused;
mod lanes;

use std::arch::x86_64::{__m256i, __m512i};
use std::ops::Range;

use super::store::{self, Targets};
use super::{Finish, Job, tiled};
use crate::number::{DataType, Op};
use lanes::{Bf16x16, Bf16x32, F16x8, F16x16, F32x8, F32x16, Lanes, Two};

#[inline]
pub(super) fn has_avx2() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c")
}

#[inline]
pub(super) fn has_avx512() -> bool {
    is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl")
}

macro_rules! tier {
    ($features:literal, $reduce:ident, $spread:ident, $register:ty, [$f32:ty, $bf16:ty, $f16:ty]) => {
        #[inline]
        pub(super) unsafe fn $reduce(job: &Job, sources: &[*const u8], targets: &Targets, len: usize) {
            #[target_feature(enable = $features)]
            unsafe fn sum<Wide: Lanes, Edge: Lanes, const AVERAGES: bool>(
                job: &Job,
                sources: &[*const u8],
                targets: &Targets,
                len: usize,
            ) {
                // SAFETY: the contract is the same.
                unsafe { fused::sum::<Wide, Edge, AVERAGES>(job, sources, targets, len, other) }
            }

            #[inline(never)]
            #[target_feature(enable = $features)]
            unsafe fn other(job: &Job, sources: &[*const u8], targets: &Targets, bytes: Range<usize>) {
                // SAFETY: the contract is the same.
                unsafe { tiled::reduce(job, sources, targets, bytes, $spread) }
            }

            let run = match (job.op, job.data_type, job.finish) {
                (_, DataType::F32, Finish::Average { .. }) => sum::<$f32, F32x8, true>,
                (_, DataType::Bf16, Finish::Average { .. }) => sum::<$bf16, Bf16x16, true>,
                (_, DataType::F16, Finish::Average { .. }) => sum::<$f16, F16x8, true>,
                (Op::Sum, DataType::F32, _) => sum::<$f32, F32x8, false>,
                (Op::Sum, DataType::Bf16, _) => sum::<$bf16, Bf16x16, false>,
                (Op::Sum, DataType::F16, _) => sum::<$f16, F16x8, false>,
                // SAFETY: the contract is the same.
                _ => return unsafe { other(job, sources, targets, 0..len) },
            };
            // SAFETY: the contract is the same, and the lanes are of the job's type.
            unsafe { run(job, sources, targets, len) }
        }

        #[target_feature(enable = $features)]
        pub(super) unsafe fn $spread(source: *const u8, targets: &Targets, range: Range<usize>) {
            // SAFETY: the contract is the same.
            unsafe { store::spread::<$register>(source, targets, range) }
        }
    };
}

tier!("avx2,f16c", reduce_avx2, spread_avx2, __m256i, [Two<F32x8>, Bf16x16, Two<F16x8>]);
tier!("avx512f,avx512bw,avx512dq,avx512vl", reduce_avx512, spread_avx512, __m512i, [F32x16, Bf16x32, F16x16]);
