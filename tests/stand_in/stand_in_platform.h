// The primitives of kernels/platform.h on a CPU. Each access through them is checked for what would
// fault on a card; plain dereferences meet only the guard pages.
#pragma once

#include "device.h"

#define METHOD inline
#define DEVICE static inline
#define KERNEL(threads) static
// A block has a thread to itself. As on a card, it finds what an earlier block left.
#define SHARED static thread_local

constexpr u32 kThreads = 64;
// Spinning blocks sleep, so this is a few milliseconds.
constexpr u32 kSpinsPerLook = 32;

using stand_in::block_barrier;
using stand_in::block_index;
using stand_in::relax;
using stand_in::thread_index;

DEVICE u64 load_relaxed(const u64* at) {
  stand_in::check_load(at, sizeof *at);
  return __atomic_load_n(at, __ATOMIC_RELAXED);
}

DEVICE u64 load_acquire(const u64* at) {
  stand_in::check_load(at, sizeof *at);
  return __atomic_load_n(at, __ATOMIC_ACQUIRE);
}

DEVICE void store_relaxed(u64* at, u64 value) {
  if (stand_in::store_lands(at, sizeof *at, &value)) __atomic_store_n(at, value, __ATOMIC_RELAXED);
}

// A pair must be aligned as a whole, but only its words are atomic.
DEVICE Pair load_pair(const u64* at) {
  stand_in::check_load(at, sizeof(Pair));
  return {__atomic_load_n(at, __ATOMIC_RELAXED), __atomic_load_n(at + 1, __ATOMIC_RELAXED)};
}

DEVICE Pair peek_pair(const u64* at) { return load_pair(at); }
DEVICE Pair poll_pair(const u64* at) { return load_pair(at); }
DEVICE void acquire_polled() { __atomic_thread_fence(__ATOMIC_ACQUIRE); }

DEVICE void store_pair(u64* at, Pair pair) {
  if (!stand_in::store_lands(at, sizeof pair, &pair)) return;
  __atomic_store_n(at, pair.first, __ATOMIC_RELAXED);
  __atomic_store_n(at + 1, pair.second, __ATOMIC_RELAXED);
}

DEVICE void store_register(u32* at, u32 value) {
  if (stand_in::store_lands(at, sizeof *at, &value)) __atomic_store_n(at, value, __ATOMIC_RELAXED);
}

DEVICE void fence_release() { __atomic_thread_fence(__ATOMIC_RELEASE); }
DEVICE void fence_full() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
DEVICE void fence_device() { __atomic_thread_fence(__ATOMIC_RELEASE); }

DEVICE u64 add_device(u64* at, u64 value) {
  stand_in::check_update(at, sizeof *at);
  return __atomic_fetch_add(at, value, __ATOMIC_RELAXED);
}

DEVICE u64 swap_device(u64* at, u64 value) {
  stand_in::check_update(at, sizeof *at);
  return __atomic_exchange_n(at, value, __ATOMIC_RELAXED);
}

DEVICE Pack load_pack(const u8* at) {
  stand_in::check_load(at, sizeof(Pack));
  return *(const Pack*)at;
}

DEVICE Pack load_shared_pack(const u8* at) { return load_pack(at); }

DEVICE void store_pack(u8* at, Pack pack) {
  if (stand_in::store_lands(at, sizeof pack, &pack)) *(Pack*)at = pack;
}

// Not every host compiler has a 16-bit float. Its exponent's bias is 112 less than a float's.
DEVICE float from_half(u16 bits) {
  u32 magnitude = bits & 0x7fff;
  u32 widened = (magnitude << 13) + (magnitude >= 0x7c00 ? 224u << 23 : 112u << 23);
  float value = magnitude < 0x400 ? magnitude * 0x1p-24f : __builtin_bit_cast(float, widened);
  return bits & 0x8000 ? -value : value;
}

DEVICE u16 to_half(float value) {
  u32 sign = __builtin_bit_cast(u32, value) >> 16 & 0x8000;
  float magnitude = __builtin_fabsf(value);
  if (value != value) return sign | 0x7e00;
  if (magnitude >= 65520.0f) return sign | 0x7c00;
  if (magnitude < 0x1p-14f) return sign | (u32)__builtin_rintf(magnitude * 0x1p24f);
  u32 bits = __builtin_bit_cast(u32, magnitude) - (112u << 23);
  return sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13;
}
