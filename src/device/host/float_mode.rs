//! The floating-point mode of a thread: rounding, flushing of denormals, and traps.
//!
//! Callers change it (`fesetround`, `torch.set_flush_denormal`, a library linked with `-ffast-math`), and our own
//! threads inherit theirs. Ranks in different modes would compute different bits.

use std::hint::black_box;

use register::{DEFAULT, FLAGS, Mode, read, write};

/// Runs `work` with rounding to nearest, denormals and no traps, and then puts the thread's mode back.
#[inline(always)]
pub(crate) fn in_default_float_mode<T>(work: impl FnOnce() -> T) -> T {
    let found = read();
    if found & !FLAGS == DEFAULT { work() } else { switched(found, work) }
}

#[cold]
#[inline(never)]
fn switched<T>(found: Mode, work: impl FnOnce() -> T) -> T {
    write(DEFAULT);
    // The compiler does not know that arithmetic depends on the mode, and could move it across either write.
    let result = black_box(black_box(work)());
    write(found);
    result
}

/// MXCSR, whose low bits only record the exceptions so far.
#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    pub(super) type Mode = u32;
    pub(super) const DEFAULT: Mode = 0x1f80;
    pub(super) const FLAGS: Mode = 0x3f;

    #[inline(always)]
    pub(super) fn read() -> Mode {
        let mut mode = 0;
        // SAFETY: it writes the four bytes of `mode`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut mode, options(nostack, preserves_flags)) };
        mode
    }

    pub(super) fn write(mode: Mode) {
        // SAFETY: the value is the default or one that the register held, so no reserved bit is set.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const mode, options(nostack)) };
    }
}

/// FPCR.
#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    pub(super) type Mode = u64;
    pub(super) const DEFAULT: Mode = 0;
    pub(super) const FLAGS: Mode = 0;

    #[inline(always)]
    pub(super) fn read() -> Mode {
        let mode;
        // SAFETY: it only reads the register.
        unsafe { asm!("mrs {}, fpcr", out(reg) mode, options(nostack, preserves_flags)) };
        mode
    }

    pub(super) fn write(mode: Mode) {
        // SAFETY: the value is the default or one that the register held.
        unsafe { asm!("msr fpcr, {}", in(reg) mode, options(nostack)) };
    }
}

/// Other CPUs do not flush denormals, which leaves the rounding mode.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod register {
    pub(super) type Mode = std::ffi::c_int;
    pub(super) const DEFAULT: Mode = 0;
    pub(super) const FLAGS: Mode = 0;

    // SAFETY: these are the C library's, and take any value.
    unsafe extern "C" {
        #[link_name = "fegetround"]
        pub(super) safe fn read() -> Mode;
        #[link_name = "fesetround"]
        pub(super) safe fn write(mode: Mode) -> Mode;
    }
}
