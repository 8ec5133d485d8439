//! Hints that start cache lines on their way. They access nothing, so any address will do.

#[cfg(target_arch = "x86_64")]
use std::arch::asm;

const LINE: usize = 64;

#[inline]
pub(crate) fn for_reading(start: *const u8, bytes: usize) {
    for _line in lines(start, bytes) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every x86-64 CPU has the instruction, which never faults.
        unsafe {
            asm!("prefetcht0 [{}]", in(reg) _line, options(nostack, readonly, preserves_flags));
        }
    }
}

#[inline]
pub(crate) fn for_writing(start: *const u8, bytes: usize) {
    for _line in lines(start, bytes) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: it never faults, and the few x86-64 CPUs that lack it do nothing.
        unsafe {
            asm!("prefetchw [{}]", in(reg) _line, options(nostack, readonly, preserves_flags));
        }
    }
}

#[inline]
fn lines(start: *const u8, bytes: usize) -> impl Iterator<Item = *const u8> {
    (0..bytes.div_ceil(LINE)).map(move |line| start.wrapping_add(line * LINE))
}
