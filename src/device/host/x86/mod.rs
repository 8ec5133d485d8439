//! The AVX2 and AVX-512 tiers: the functions into which the generic code is compiled for each.
//!
//! Each has the contract of the generic function that it calls, and needs a CPU with its features.

mod fused;
mod lanes;

use std::arch::x86_64::{__m256i, __m512i};
use std::ops::Range;

use super::store::{self, Targets};
use super::{Job, tiled};
use crate::number::{DataType, Op};
use lanes::{Bf16x16, Bf16x32, F16x8, F16x16, F32x8, F32x16, Lanes};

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
            unsafe fn sum<Wide: Lanes, Edge: Lanes>(job: &Job, from: &[*const u8], to: &Targets, len: usize) {
                // SAFETY: the contract is the same.
                unsafe { fused::sum::<Wide, Edge>(job.finish, from, to, len) }
            }

            #[target_feature(enable = $features)]
            unsafe fn other(job: &Job, sources: &[*const u8], targets: &Targets, len: usize) {
                // SAFETY: the contract is the same.
                unsafe { tiled::reduce(job, sources, targets, len, $spread) }
            }

            let run = match (job.op, job.data_type) {
                (Op::Sum | Op::Avg, DataType::F32) => sum::<$f32, F32x8>,
                (Op::Sum | Op::Avg, DataType::Bf16) => sum::<$bf16, Bf16x16>,
                (Op::Sum | Op::Avg, DataType::F16) => sum::<$f16, F16x8>,
                _ => other,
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

tier!("avx2,f16c", reduce_avx2, spread_avx2, __m256i, [F32x8, Bf16x16, F16x8]);
tier!("avx512f,avx512bw,avx512dq,avx512vl", reduce_avx512, spread_avx512, __m512i, [F32x16, Bf16x32, F16x16]);
