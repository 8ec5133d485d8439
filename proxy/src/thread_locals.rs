//! A library's thread-local storage, as the dynamic linker describes it.

use std::ffi::{c_int, c_void};
use std::{ptr, slice};

/// The dynamic linker's number for a library's thread-local storage. Zero if it has none.
#[derive(Clone, Copy)]
pub(crate) struct ThreadLocals(usize);

impl ThreadLocals {
    /// # Safety
    ///
    /// `library` must come from `dlopen`, and never be unloaded.
    pub(crate) unsafe fn of(library: *mut c_void) -> Self {
        let mut module = 0;
        // SAFETY: the caller vouches for the handle, and this request stores a `size_t`.
        unsafe { libc::dlinfo(library, libc::RTLD_DI_TLS_MODID, (&raw mut module).cast()) };
        Self(module)
    }

    /// Gives the calling thread's copy the contents that a new thread's has.
    ///
    /// # Safety
    ///
    /// Nothing may rely on the present contents, be it a running function or a pending destructor.
    pub(crate) unsafe fn reset(mut self) {
        unsafe extern "C" fn visit(object: *mut libc::dl_phdr_info, _: usize, wanted: *mut c_void) -> c_int {
            // SAFETY: the linker lends `object` for this call, and `wanted` is the number below.
            let (object, wanted) = unsafe { (&*object, *wanted.cast::<usize>()) };
            // The copy is null for a thread that has not used it.
            let copy = object.dlpi_tls_data.cast::<u8>();
            if object.dlpi_tls_modid != wanted || copy.is_null() {
                return 0;
            }
            // SAFETY: a loaded object has that many program headers.
            let headers = unsafe { slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into()) };
            if let Some(segment) = headers.iter().find(|header| header.p_type == libc::PT_TLS) {
                let image =
                    ptr::with_exposed_provenance(object.dlpi_addr.wrapping_add(segment.p_vaddr) as usize);
                // SAFETY: a thread's copy has `p_memsz` bytes. They start as the `p_filesz` bytes of the
                // image, followed by zeros.
                unsafe {
                    copy.write_bytes(0, segment.p_memsz as usize);
                    copy.copy_from_nonoverlapping(image, segment.p_filesz as usize);
                }
            }
            1
        }
        // SAFETY: `visit` gets the pointer that it expects, and keeps nothing.
        unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut self.0).cast()) };
    }
}
