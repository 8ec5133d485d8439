// NVIDIA, from sm_70 on, in inline PTX so that clang and nvcc read the same text.
#pragma once

#if defined(__NVCC__)
#define DEVICE static __device__ __forceinline__
#define METHOD __device__ __forceinline__
#define OUTLINED static __device__ __noinline__
#define KERNEL(threads) extern "C" __global__ __launch_bounds__(threads, 1)
#define SHARED __shared__
#else
#define METHOD __attribute__((device, always_inline)) inline
#define DEVICE static METHOD
#define OUTLINED static __attribute__((device, noinline))
#define KERNEL(threads) extern "C" __attribute__((global, launch_bounds(threads, 1)))
#define SHARED __attribute__((shared))
#endif

constexpr u32 kThreads = 512;
constexpr u32 kSpinsPerLook = 1024;

DEVICE u32 thread_index() {
  u32 index;
  asm("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

DEVICE u32 block_index() {
  u32 index;
  asm("mov.u32 %0, %%ctaid.x;" : "=r"(index));
  return index;
}

DEVICE void block_barrier() { __syncthreads(); }
DEVICE void relax() {}

DEVICE u64 load_relaxed(const u64* at) {
  u64 value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(at) : "memory");
  return value;
}

DEVICE u64 load_acquire(const u64* at) {
  u64 value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(at) : "memory");
  return value;
}

DEVICE void store_relaxed(u64* at, u64 value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(at), "l"(value) : "memory");
}

DEVICE Pair load_pair(const u64* at) {
  Pair pair;
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];" : "=l"(pair.first), "=l"(pair.second) : "l"(at) : "memory");
  return pair;
}

DEVICE Pair peek_pair(const u64* at) { return load_pair(at); }

DEVICE Pair poll_pair(const u64* at) {
  Pair pair;
  asm volatile("ld.acquire.sys.global.v2.u64 {%0, %1}, [%2];" : "=l"(pair.first), "=l"(pair.second) : "l"(at) : "memory");
  return pair;
}

// A fence would wait for stores, which costs more than the acquiring loads do.
DEVICE void acquire_polled() {}

DEVICE void store_pair(u64* at, Pair pair) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(at), "l"(pair.first), "l"(pair.second) : "memory");
}

DEVICE void store_register(u32* at, u32 value) {
  asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(at), "r"(value) : "memory");
}

DEVICE void fence_release() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }
DEVICE void fence_full() { asm volatile("fence.sc.sys;" ::: "memory"); }
DEVICE void fence_device() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

DEVICE u64 add_device(u64* at, u64 value) {
  asm volatile("atom.relaxed.gpu.global.add.u64 %0, [%1], %0;" : "+l"(value) : "l"(at) : "memory");
  return value;
}

DEVICE u64 swap_device(u64* at, u64 value) {
  asm volatile("atom.relaxed.gpu.global.exch.b64 %0, [%1], %0;" : "+l"(value) : "l"(at) : "memory");
  return value;
}

// Each byte is read once, so it is kept out of L1, and that of the host or a peer out of every cache. The hint also
// makes it the first to leave L2, which keeps more of the slots there.
DEVICE Pack load_pack(const u8* at) {
  Pack pack;
  asm volatile("ld.relaxed.sys.global.L1::evict_first.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(pack.word[0]), "=r"(pack.word[1]), "=r"(pack.word[2]), "=r"(pack.word[3])
               : "l"(at));
  return pack;
}

DEVICE Pack load_shared_pack(const u8* at) {
  Pack pack;
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(pack.word[0]), "=r"(pack.word[1]), "=r"(pack.word[2]), "=r"(pack.word[3])
               : "l"(at));
  return pack;
}

DEVICE void store_pack(u8* at, Pack pack) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(at), "r"(pack.word[0]), "r"(pack.word[1]),
               "r"(pack.word[2]), "r"(pack.word[3]));
}

DEVICE float from_half(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

DEVICE u16 to_half(float value) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
