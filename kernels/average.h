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
DEVICE void weigh(typename N::Wide (&sums)[Count], typename N::Wide* shrunk, const Source& next, u32 index, const Arithmetic& how) {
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

// A reduction by any operator, which takes its sources one by one.
template <class N, u32 Count> struct Total {
  typename N::Wide sums[Count], shrunk[N::kMayOverflow ? Count : 1];

  DEVICE Total empty() {
    Total total = {};
    // Adding to minus zero changes no value.
    UNROLLED for (auto& sum : total.sums) sum = -typename N::Wide();
    return total;
  }

  template <class Source> METHOD void add(const Source& next, u32 index, const Arithmetic& how) {
    if (!N::kInteger && how.divisor) weigh<N>(sums, shrunk, next, index, how);
    else if (index == 0) begin<N>(sums, next);
    else fold<N>(sums, next, how);
  }

  METHOD void finish(const Arithmetic& how) {
    if constexpr (N::kInteger) average<N>(sums, how);
    else if (how.divisor) UNROLLED for (u32 i = 0; i < Count; i++) sums[i] = mean<N>(sums[i], shrunk[N::kMayOverflow ? i : 0], how);
  }
};
