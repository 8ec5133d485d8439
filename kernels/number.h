// Element types and operators. src/device/host gives the same bits.
#pragma once
#include "platform.h"

enum Action : u32 { kCombine, kComplete, kScale, kAdd };
enum Type : u32 { kI8, kU8, kI32, kU32, kI64, kU64, kF16, kF32, kF64, kBf16, kF8E4M3, kF8E5M2 };
enum Op : u32 { kSum, kProd, kMax, kMin, kAvg, kAnd, kOr, kXor };

// What a step does to its elements.
struct Arithmetic {
  Type type;
  Op op;
  u32 divisor;  // or 0
};

DEVICE Arithmetic arithmetic(u32 shape, u32 ranks, Action action) {
  Op op = Op(shape >> 8 & 15);
  return {Type(shape >> 4 & 15), op == kAvg || action == kAdd ? kSum : op, op == kAvg && action == kComplete ? ranks : 0};
}

template <class T> OUTLINED T quotient(T dividend, T divisor) { return dividend / divisor; }

// Each kind of number has the `Bits` that memory holds and the `Wide` type in which it accumulates.

// Signed and unsigned integers share their code: they differ only in comparison and division.
template <class B, class W> struct Integer {
  using Bits = B;
  using Wide = W;
  static constexpr bool kInteger = true;
  DEVICE Wide widen(Bits bits) { return bits; }
  DEVICE Bits narrow(Wide wide) { return (Bits)wide; }
  DEVICE Wide sign_bit(Type type) { return type % 2 == 0 ? Wide(1) << (8 * sizeof(Bits) - 1) : 0; }

  // Whether `next` replaces `best` in a maximum or a minimum.
  DEVICE bool beats(Wide next, Wide best, const Arithmetic& how) {
    Wide order = how.op == kMax ? sign_bit(how.type) : ~sign_bit(how.type);
    return (next ^ order) > (best ^ order);
  }

  DEVICE Wide divide(Wide sum, const Arithmetic& how) {
    bool negative = sum & sign_bit(how.type);
    Wide magnitude = quotient<Wide>(narrow(negative ? 0 - sum : sum), how.divisor);
    return negative ? 0 - magnitude : magnitude;
  }
};

template <class B, class W> struct Floating {
  using Bits = B;
  using Wide = W;
  static constexpr bool kInteger = false;
  DEVICE bool is_nan(Wide value) { return value != value; }
  DEVICE Wide divide(Wide sum, const Arithmetic& how) { return quotient<Wide>(sum, how.divisor); }

  DEVICE bool beats(Wide next, Wide best, const Arithmetic& how) {
    Wide order = how.op == kMax ? 1 : -1;
    return (next * order > best * order) | is_nan(next);
  }
};

template <class B, class W> struct Native : Floating<B, W> {
  DEVICE W widen(B bits) { return bit_cast<W>(bits); }
  DEVICE B narrow(W wide) { return bit_cast<B>(wide); }
};

struct Half : Floating<u16, float> {
  DEVICE float widen(u16 bits) { return from_half(bits); }
  DEVICE u16 narrow(float wide) { return to_half(wide); }
};

// Drops the low `Shift` bits, rounding to nearest even.
template <u32 Shift> DEVICE u32 round_off(u32 bits) { return (bits + (1u << (Shift - 1)) - 1 + (bits >> Shift & 1)) >> Shift; }

struct Brain : Floating<u16, float> {
  DEVICE float widen(u16 bits) { return bit_cast<float>((u32)bits << 16); }
  DEVICE u16 narrow(float wide) { return is_nan(wide) ? 0x7fff : round_off<16>(bit_cast<u32>(wide)); }
};

// The OCP 8-bit floats, with 3 or 2 bits of mantissa. They saturate.
template <u32 Mantissa> struct Quarter : Floating<u8, float> {
  static constexpr u32 kBias = Mantissa == 3 ? 7 : 15;
  static constexpr u32 kLargest = Mantissa == 3 ? 0x43e00000 : 0x47600000;  // 448 and 57,344

  DEVICE float widen(u8 bits) {
    if (Mantissa == 2) return from_half(bits << 8);
    u32 magnitude = bits & 0x7f;
    return from_half((bits & 0x80) << 8 | (magnitude == 0x7f ? 0x7e00 : magnitude << 7)) * 256.0f;
  }

  DEVICE u8 narrow(float wide) {
    u32 bits = bit_cast<u32>(wide), magnitude = lesser(bits & 0x7fffffff, +kLargest);
    // Adding this power of two leaves a subnormal's mantissa, rounded, in the low bits of the sum.
    constexpr u32 kAligner = (127 + 24 - kBias - Mantissa) << 23;
    u32 subnormal = bit_cast<u32>(bit_cast<float>(magnitude) + bit_cast<float>(+kAligner)) - kAligner;
    u32 normal = round_off<23 - Mantissa>(magnitude - ((127 - kBias) << 23));
    u32 code = is_nan(wide) ? 0x7f : magnitude < (128 - kBias) << 23 ? subnormal : normal;
    return code | (bits >> 24 & 0x80);
  }
};

// Runs `body` with `N` naming the kind of number for `type`.
#define FOR_NUMBER(type, body)                                          \
  switch (type) {                                                       \
    case kF32: { using N = Native<u32, float>; body; } break;           \
    case kBf16: { using N = Brain; body; } break;                       \
    case kF16: { using N = Half; body; } break;                         \
    case kF64: { using N = Native<u64, double>; body; } break;          \
    case kF8E4M3: { using N = Quarter<3>; body; } break;                \
    case kF8E5M2: { using N = Quarter<2>; body; } break;                \
    case kI8: case kU8: { using N = Integer<u8, u32>; body; } break;    \
    case kI32: case kU32: { using N = Integer<u32, u32>; body; } break; \
    default: { using N = Integer<u64, u64>; body; }                     \
  }

// sums[i] = sums[i] op next(i). The operator is the same for the whole block, so its branch is cheap.
template <class N, u32 Count, class Source>
DEVICE void fold(typename N::Wide (&sums)[Count], const Source& next, const Arithmetic& how) {
  using Wide = typename N::Wide;
  if (how.op == kSum) {
    UNROLLED for (u32 i = 0; i < Count; i++) sums[i] += next.template element<N>(i);
  } else if (how.op == kProd) {
    UNROLLED for (u32 i = 0; i < Count; i++) sums[i] *= next.template element<N>(i);
  } else if (!N::kInteger || how.op <= kMin) {
    UNROLLED for (u32 i = 0; i < Count; i++) {
      Wide value = next.template element<N>(i);
      sums[i] = N::beats(value, sums[i], how) ? value : sums[i];
    }
  } else if constexpr (N::kInteger) {
    Wide both = how.op == kXor ? 0 : ~Wide(0), either = how.op == kAnd ? 0 : ~Wide(0);
    UNROLLED for (u32 i = 0; i < Count; i++) {
      Wide value = next.template element<N>(i);
      sums[i] = (sums[i] & value & both) | ((sums[i] ^ value) & either);
    }
  }
}

template <class N, u32 Count, class Source> DEVICE void begin(typename N::Wide (&sums)[Count], const Source& first) {
  UNROLLED for (u32 i = 0; i < Count; i++) sums[i] = first.template element<N>(i);
}

template <class N, u32 Count> DEVICE void average(typename N::Wide (&sums)[Count], const Arithmetic& how) {
  if (how.divisor) UNROLLED for (u32 i = 0; i < Count; i++) sums[i] = N::divide(sums[i], how);
}

// Element `index` of some little-endian words, and its inverse, which expects zeros there.
template <class N> DEVICE typename N::Wide extract(const u32* words, u32 index) {
  using Bits = typename N::Bits;
  if constexpr (sizeof(Bits) == 8) return N::widen((u64)words[2 * index + 1] << 32 | words[2 * index]);
  else return N::widen((Bits)(words[index * sizeof(Bits) / 4] >> index * sizeof(Bits) % 4 * 8));
}

template <class N> DEVICE void insert(u32* words, u32 index, typename N::Wide wide) {
  typename N::Bits bits = N::narrow(wide);
  if constexpr (sizeof bits == 8) words[2 * index] = (u32)bits, words[2 * index + 1] = bits >> 32;
  else words[index * sizeof bits / 4] |= (u32)bits << index * sizeof bits % 4 * 8;
}
