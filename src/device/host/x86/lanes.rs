//! Registers of `f32`, and how `f32`, `bf16` and `f16` get into and out of them.
//!
//! No function here touches memory. They are unsafe for one reason, and sound on one condition: that
//! the CPU has the registers in their signatures (AVX2 with F16C, or AVX-512).
#![allow(unsafe_op_in_unsafe_fn, reason = "every body is intrinsics under the condition above")]

use std::arch::x86_64::*;
use std::marker::PhantomData;

use crate::device::host::element::{Bf16, F16, Float};

/// Some number of `f32`.
pub(super) trait Vector: Tested {
    unsafe fn splat(x: f32) -> Self;
    unsafe fn add(self, x: Self) -> Self;
    unsafe fn mul(self, x: Self) -> Self;
    unsafe fn div(self, x: Self) -> Self;
}

/// Questions about the lanes of a [`Vector`].
pub(super) trait Tested: Copy {
    /// An answer for each lane.
    type Mask;

    /// Where either is a NaN.
    unsafe fn nans(self, x: Self) -> Self::Mask;
    /// Where it is a NaN, or its size exceeds `limit`.
    unsafe fn beyond(self, limit: f32) -> Self::Mask;
    unsafe fn either(a: Self::Mask, b: Self::Mask) -> Self::Mask;
    unsafe fn any(mask: Self::Mask) -> bool;
}

macro_rules! tested {
    ($(with $generic:ident:)? [$type:ty], $mask:ty, |$a:ident, $b:ident| $nans:expr, $beyond:expr, $either:expr, $any:expr) => {
        impl$(<$generic: Tested>)? Tested for $type {
            type Mask = $mask;

            #[inline(always)]
            unsafe fn nans(self, $b: Self) -> $mask {
                let $a = self;
                $nans
            }
            #[inline(always)]
            unsafe fn beyond(self, $b: f32) -> $mask {
                let $a = self;
                $beyond
            }
            #[inline(always)]
            unsafe fn either($a: $mask, $b: $mask) -> $mask {
                $either
            }
            #[inline(always)]
            unsafe fn any($a: $mask) -> bool {
                $any
            }
        }
    };
}

tested!([f32], bool, |a, b| a.is_nan() | b.is_nan(), a.is_nan() | (a.abs() > b), a | b, a);
tested!(
    [__m256],
    __m256,
    |a, b| _mm256_cmp_ps::<_CMP_UNORD_Q>(a, b),
    _mm256_cmp_ps::<_CMP_NLE_UQ>(_mm256_andnot_ps(_mm256_set1_ps(-0.0), a), _mm256_set1_ps(b)),
    _mm256_or_ps(a, b),
    _mm256_movemask_ps(a) != 0
);
tested!(
    [__m512],
    __mmask16,
    |a, b| _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(a, b),
    _mm512_cmp_ps_mask::<_CMP_NLE_UQ>(_mm512_abs_ps(a), _mm512_set1_ps(b)),
    a | b,
    a != 0
);
tested!(
    with V: [[V; 2]],
    V::Mask,
    |a, b| V::either(a[0].nans(b[0]), a[1].nans(b[1])),
    V::either(a[0].beyond(b), a[1].beyond(b)),
    V::either(a, b),
    V::any(a)
);

macro_rules! vector {
    ($type:ty, $splat:expr, $add:expr, $mul:expr, $div:expr) => {
        impl Vector for $type {
            #[inline(always)]
            unsafe fn splat(x: f32) -> Self {
                $splat(x)
            }
            #[inline(always)]
            unsafe fn add(self, x: Self) -> Self {
                $add(self, x)
            }
            #[inline(always)]
            unsafe fn mul(self, x: Self) -> Self {
                $mul(self, x)
            }
            #[inline(always)]
            unsafe fn div(self, x: Self) -> Self {
                $div(self, x)
            }
        }
    };
}

vector!(f32, f32::from, std::ops::Add::add, std::ops::Mul::mul, std::ops::Div::div);
vector!(__m256, _mm256_set1_ps, _mm256_add_ps, _mm256_mul_ps, _mm256_div_ps);
vector!(__m512, _mm512_set1_ps, _mm512_add_ps, _mm512_mul_ps, _mm512_div_ps);

impl<V: Vector> Vector for [V; 2] {
    #[inline(always)]
    unsafe fn splat(x: f32) -> Self {
        [V::splat(x); 2]
    }
    #[inline(always)]
    unsafe fn add(self, x: Self) -> Self {
        [self[0].add(x[0]), self[1].add(x[1])]
    }
    #[inline(always)]
    unsafe fn mul(self, x: Self) -> Self {
        [self[0].mul(x[0]), self[1].mul(x[1])]
    }
    #[inline(always)]
    unsafe fn div(self, x: Self) -> Self {
        [self[0].div(x[0]), self[1].div(x[1])]
    }
}

/// Several elements at once, converted like one alone. `narrow` is never given a NaN.
pub(super) trait Lanes {
    type Element: Float<Wide = f32>;
    /// The elements as they lie in memory.
    type Packed: Copy;
    /// The elements as `f32`, in whichever order `narrow` undoes.
    type Wide: Vector;

    unsafe fn widen(packed: Self::Packed) -> Self::Wide;
    unsafe fn narrow(wide: Self::Wide) -> Self::Packed;
}

/// One element at a time.
pub(super) struct One<E>(PhantomData<E>);

impl<E: Float<Wide = f32>> Lanes for One<E> {
    type Element = E;
    type Packed = E;
    type Wide = f32;

    #[inline(always)]
    unsafe fn widen(packed: E) -> f32 {
        packed.widen()
    }
    #[inline(always)]
    unsafe fn narrow(wide: f32) -> E {
        E::narrow(wide)
    }
}

/// Twice the elements of `L`, so that a block spreads its fixed costs over more of them.
pub(super) struct Two<L>(PhantomData<L>);

impl<L: Lanes> Lanes for Two<L> {
    type Element = L::Element;
    type Packed = [L::Packed; 2];
    type Wide = [L::Wide; 2];

    #[inline(always)]
    unsafe fn widen(packed: Self::Packed) -> Self::Wide {
        [L::widen(packed[0]), L::widen(packed[1])]
    }
    #[inline(always)]
    unsafe fn narrow(wide: Self::Wide) -> Self::Packed {
        [L::narrow(wide[0]), L::narrow(wide[1])]
    }
}

macro_rules! lanes {
    ($name:ident of $element:ty, |$packed:ident: $Packed:ty| $widen:expr, |$wide:ident: $Wide:ty| $narrow:expr) => {
        pub(super) struct $name;

        impl Lanes for $name {
            type Element = $element;
            type Packed = $Packed;
            type Wide = $Wide;

            #[inline(always)]
            unsafe fn widen($packed: $Packed) -> $Wide {
                $widen
            }
            #[inline(always)]
            unsafe fn narrow($wide: $Wide) -> $Packed {
                $narrow
            }
        }
    };
}

lanes!(F32x8 of f32, |x: __m256| x, |x: __m256| x);
lanes!(F32x16 of f32, |x: __m512| x, |x: __m512| x);

const NEAREST: i32 = _MM_FROUND_TO_NEAREST_INT;

lanes!(F16x8 of F16, |x: __m128i| _mm256_cvtph_ps(x), |x: __m256| _mm256_cvtps_ph::<NEAREST>(x));
lanes!(F16x16 of F16, |x: __m256i| _mm512_cvtph_ps(x), |x: __m512| _mm512_cvtps_ph::<NEAREST>(x));

// A 32-bit lane holds two bf16. Shifting gives the even elements and masking the odd ones, so nothing
// crosses lanes. The CPU's own conversion to bf16 is of no use: it flushes denormals.
const UPPER_HALF: i32 = -1 << 16;

lanes!(
    Bf16x16 of Bf16,
    |x: __m256i| [
        _mm256_castsi256_ps(_mm256_slli_epi32::<16>(x)),
        _mm256_castsi256_ps(_mm256_and_si256(x, _mm256_set1_epi32(UPPER_HALF))),
    ],
    |x: [__m256; 2]| round_256(_mm256_castps_si256(x[0]), _mm256_castps_si256(x[1]))
);
lanes!(
    Bf16x32 of Bf16,
    |x: __m512i| [
        _mm512_castsi512_ps(_mm512_slli_epi32::<16>(x)),
        _mm512_castsi512_ps(_mm512_and_si512(x, _mm512_set1_epi32(UPPER_HALF))),
    ],
    |x: [__m512; 2]| _mm512_mask_blend_epi16(0xaaaa_aaaa, _mm512_srli_epi32::<16>(round_512(x[0])), round_512(x[1]))
);

/// The nearest bf16 of each `f32`, or the even one of two.
#[inline(always)]
unsafe fn round_256(even: __m256i, odd: __m256i) -> __m256i {
    let kept = _mm256_blend_epi16::<0xaa>(_mm256_srli_epi32::<16>(even), odd);
    let dropped = _mm256_blend_epi16::<0xaa>(even, _mm256_slli_epi32::<16>(odd));
    // With the last kept bit among them, the dropped bits exceed a half exactly if the value rounds up.
    let dropped = _mm256_or_si256(dropped, _mm256_and_si256(kept, _mm256_set1_epi16(1)));
    let signed = _mm256_xor_si256(dropped, _mm256_set1_epi16(i16::MIN));
    _mm256_sub_epi16(kept, _mm256_cmpgt_epi16(signed, _mm256_setzero_si256()))
}

/// Leaves the nearest bf16, or the even one of two, in the upper half of each lane.
#[inline(always)]
unsafe fn round_512(x: __m512) -> __m512i {
    let bits = _mm512_castps_si512(x);
    let odd = _mm512_and_si512(_mm512_srli_epi32::<16>(bits), _mm512_set1_epi32(1));
    _mm512_add_epi32(_mm512_add_epi32(bits, _mm512_set1_epi32(0x7fff)), odd)
}
