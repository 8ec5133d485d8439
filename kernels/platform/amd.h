// AMD, through clang's builtins: LLVM's AMDGPU memory model picks the waits and cache controls of each
// architecture. Nothing here depends on the size of a wave, on PCIe atomics or on hostcall.
#pragma once

#define METHOD __attribute__((device, always_inline)) inline
#define DEVICE static METHOD
#define KERNEL(threads) extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, threads)))
#define SHARED __attribute__((shared))

constexpr u32 kThreads = 512;
constexpr u32 kSpinsPerLook = 512;

template <class T> using Global = __attribute__((address_space(1))) T;
using Words = u32 __attribute__((ext_vector_type(4)));
using Longs = u64 __attribute__((ext_vector_type(2)));

DEVICE u32 thread_index() { return __builtin_amdgcn_workitem_id_x(); }
DEVICE u32 block_index() { return __builtin_amdgcn_workgroup_id_x(); }

// Waits for this wave's stores and cache write-backs. The memory model puts such a wait in a release, but
// LLVM 19 does not count a write-back as outstanding, and drops the wait where it sees no store either.
DEVICE void finish_stores() {
#if defined(__GFX8__) || defined(__GFX9__)
  asm volatile("s_waitcnt vmcnt(0)" ::: "memory");
#elif defined(__GFX10__) || defined(__GFX11__)
  asm volatile("s_waitcnt_vscnt null, 0x0" ::: "memory");
#else
  asm volatile("s_wait_storecnt 0x0" ::: "memory");
#endif
}

// On gfx12.5 a cache write-back can overtake earlier accesses, and later loads can overtake an invalidation.
// LLVM 22 lacks the waits that prevent both.
DEVICE void order_cache_control() {
#if defined(__gfx1250__) || defined(__gfx1251__)
  asm volatile("s_wait_loadcnt 0x0\n\ts_wait_storecnt 0x0" ::: "memory");
#endif
}

// One thread goes on to release the whole block's stores, and can wait only for its own wave's.
DEVICE void block_barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  finish_stores();
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

DEVICE void relax() { __builtin_amdgcn_s_sleep(1); }

DEVICE u64 load_relaxed(const u64* at) { return __atomic_load_n((const Global<u64>*)at, __ATOMIC_RELAXED); }
DEVICE void store_relaxed(u64* at, u64 value) { __atomic_store_n((Global<u64>*)at, value, __ATOMIC_RELAXED); }
DEVICE Pair load_pair(const u64* at) { return {load_relaxed(at), load_relaxed(at + 1)}; }

DEVICE u64 load_acquire(const u64* at) {
  u64 value = __atomic_load_n((const Global<u64>*)at, __ATOMIC_ACQUIRE);
  order_cache_control();
  return value;
}

// A volatile load passes the caches as an atomic one does, and may be 16 bytes wide. Only the fence invalidates them.
DEVICE Pair peek_pair(const u64* at) {
  Longs longs = *(const volatile Global<Longs>*)at;
  return {longs.x, longs.y};
}

DEVICE Pair poll_pair(const u64* at) { return peek_pair(at); }
DEVICE void acquire_polled() { __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, ""), order_cache_control(); }

// One 16-byte store, so that a wave fills whole lines on PCIe. Where an atomic store has a scope, so has a volatile
// one. Elsewhere it is the same instruction as a plain store, which unlike a volatile one is not waited for.
DEVICE void store_pair(u64* at, Pair pair) {
#if defined(__GFX10__) || defined(__GFX11__) || defined(__gfx900__) || defined(__gfx906__) || defined(__gfx908__) || \
    defined(__gfx90a__)
  asm volatile("" ::: "memory");
  *(Global<Longs>*)at = Longs{pair.first, pair.second};
  asm volatile("" ::: "memory");
#else
  *(volatile Global<Longs>*)at = Longs{pair.first, pair.second};
#endif
}

DEVICE void store_register(u32* at, u32 value) { __atomic_store_n((Global<u32>*)at, value, __ATOMIC_RELAXED); }

DEVICE void fence_release() { order_cache_control(), __builtin_amdgcn_fence(__ATOMIC_RELEASE, ""), finish_stores(); }
DEVICE void fence_device() { order_cache_control(), __builtin_amdgcn_fence(__ATOMIC_RELEASE, "agent"), finish_stores(); }

DEVICE void fence_full() {
  order_cache_control();
  __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "");
  finish_stores();
  order_cache_control();
}

DEVICE u64 add_device(u64* at, u64 value) {
  return __hip_atomic_fetch_add((Global<u64>*)at, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

DEVICE u64 swap_device(u64* at, u64 value) {
  return __hip_atomic_exchange((Global<u64>*)at, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

DEVICE Pack load_pack(const u8* at) {
  Words words = *(const Global<Words>*)at;
  return {{words.x, words.y, words.z, words.w}};
}

DEVICE Pack load_shared_pack(const u8* at) { return load_pack(at); }

DEVICE void store_pack(u8* at, Pack pack) {
  *(Global<Words>*)at = Words{pack.word[0], pack.word[1], pack.word[2], pack.word[3]};
}

DEVICE float from_half(u16 bits) { return __builtin_bit_cast(_Float16, bits); }

DEVICE u16 to_half(float value) {
  // Keeps a product or quotient from being folded into the conversion, which would round only once.
  asm("" : "+v"(value));
  return __builtin_bit_cast(u16, (_Float16)value);
}
