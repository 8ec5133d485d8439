// Averages. That of finite values is finite, and has the bits of the plain sum's quotient wherever that is.
//
// An element whose sum overflows takes a second sum in its place, of terms that were first made smaller.
// src/device/host/tiled.rs does the same.
#pragma once
#include "number.h"

// The terms of an average weigh at most twice the number of ranks in all, so their shrunk sum cannot overflow.
constexpr float kShrink = 0x1p-16f;

// For sums that have not overflowed, of sources that stand for one rank each.
template <class N, u32 Count> DEVICE void average(typename N::Wide (&sums)[Count], const Arithmetic& how) {
  if (how.divisor) UNROLLED for (u32 i = 0; i < Count; i++) sums[i] = N::divide(sums[i], how);
}

// Whether `sums` are those of an average, and one of them may have overflowed.
template <class N, u32 Count> DEVICE bool needs_care(const typename N::Wide (&sums)[Count], const Arithmetic& how) {
  bool are_finite = true;
  if constexpr (N::kMayOverflow)
    if (how.divisor) UNROLLED for (u32 i = 0; i < Count; i++) are_finite &= N::is_finite(sums[i]);
  return !are_finite;
}

// Adds source number `index` of an average of floats to both sums.
template <class N, u32 Count, class Source>
DEVICE void weigh(typename N::Wide (&sums)[Count], typename N::Wide (&shrunk)[Count], const Source& next, u32 index,
                  const Arithmetic& how) {
  typename N::Wide weight = index < 2 ? 1u << (how.shifts >> 4 * index & 15) : 1u;
  UNROLLED for (u32 i = 0; i < Count; i++) {
    typename N::Wide value = next.template element<N>(i);
    sums[i] += value * weight;
    if constexpr (N::kMayOverflow) shrunk[i] += value * (weight * kShrink);
  }
}

// One element of any average of floats. Rounding may have carried it past the type's largest value.
template <class N> DEVICE typename N::Wide mean(typename N::Wide sum, typename N::Wide shrunk, const Arithmetic& how) {
  using Wide = typename N::Wide;
  bool has_overflowed = N::kMayOverflow && !N::is_finite(sum);
  if (has_overflowed) sum = shrunk;
  Wide result = quotient<Wide>(sum, how.divisor * Wide(has_overflowed ? kShrink : 1));
  if constexpr (sizeof(typename N::Bits) > 1)
    if (N::is_finite(sum)) return result > N::largest() ? N::largest() : result < -N::largest() ? -N::largest() : result;
  if constexpr (sizeof(typename N::Bits) == 4) return N::tidy(result);
  return result;
}

// For the sums of the first `ranks` of `sources`, which only types that may overflow need, and use up.
template <class N, u32 Count, class Source, u32 Most>
DEVICE void average(typename N::Wide (&sums)[Count], const Arithmetic& how, Source (&sources)[Most], u32 ranks) {
  if constexpr (N::kMayOverflow) {
    if (needs_care<N>(sums, how)) {
      typename N::Wide shrunk[Count] = {};
      ROLLED for (u32 rank = 0; rank < ranks; rank++) {
        UNROLLED for (u32 i = 0; i < Count; i++) shrunk[i] += sources[0].template element<N>(i) * kShrink;
        // Registers cannot be indexed, so the next source moves to the front.
        UNROLLED for (u32 i = 1; i < Most; i++) sources[i - 1] = sources[i];
      }
      UNROLLED for (u32 i = 0; i < Count; i++) sums[i] = mean<N>(sums[i], shrunk[i], how);
      return;
    }
  }
  average<N>(sums, how);
}
