//! The one way in from C: it exports a function, stops panics, and turns errors into result codes.

use std::ffi::{CStr, c_char, c_int};
use std::panic::{self, AssertUnwindSafe};

use super::last_error;
use crate::error::{Error, ErrorKind, Result, error};

/// Defines Rust functions that return a [`Result`], and exports each under its own name and, for profilers,
/// with a `p` in front.
macro_rules! export {
    (@each $prefixes:tt $($(#[$doc:meta])* fn $name:ident $parameters:tt -> Result<$reply:ty> $body:block)*) => {$(
        $(#[$doc])*
        #[inline]
        fn $name $parameters -> Result<$reply> $body
        export!(@symbols $prefixes $name $parameters $reply);
    )*};
    (@symbols [$($prefix:literal),*] $name:ident $parameters:tt $reply:ty) => {
        $(export!(@symbol $prefix $name $parameters $reply);)*
    };
    (@symbol $prefix:literal $name:ident ($($parameter:ident: $type:ty),* $(,)?) $reply:ty) => {
        const _: () = {
            #[unsafe(export_name = concat!($prefix, stringify!($name)))]
            extern "C" fn symbol($($parameter: $type),*) -> <$reply as $crate::ffi::boundary::Reply>::C {
                $crate::ffi::boundary::enter(|| $name($($parameter),*))
            }
        };
    };
    ($($function:tt)*) => { export!(@each ["", "p"] $($function)*); };
}

/// As [`export`], for convoke's own functions, which have one name.
macro_rules! extend {
    ($($function:tt)*) => { export!(@each [""] $($function)*); };
}
pub(super) use {export, extend};

#[inline]
pub(super) fn enter<R: Reply>(function: impl FnOnce() -> Result<R>) -> R::C {
    match panic::catch_unwind(AssertUnwindSafe(function)) {
        Ok(Ok(reply)) => reply.success(),
        Ok(Err(error)) => R::failure(report(&error)),
        Err(_) => R::failure(report(&error!(Internal, "convoke panicked; the message is on standard error"))),
    }
}

/// Makes `error` the process's latest, and gives its code.
#[cold]
pub(super) fn report(error: &Error) -> Code {
    // The text goes to a subscriber, which may be anyone's.
    let _ = panic::catch_unwind(|| last_error::record(error));
    match error.kind() {
        ErrorKind::Device => Code::UnhandledDeviceError,
        ErrorKind::System => Code::SystemError,
        ErrorKind::Internal => Code::InternalError,
        ErrorKind::InvalidArgument => Code::InvalidArgument,
        ErrorKind::InvalidUsage | ErrorKind::Mismatch | ErrorKind::Aborted => Code::InvalidUsage,
        // Clients built before NCCL 2.30 take `ncclTimeout` for a value outside the enum.
        ErrorKind::Remote | ErrorKind::Timeout => Code::RemoteError,
    }
}

/// The values of `ncclResult_t` that convoke returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub(super) enum Code {
    Success,
    UnhandledDeviceError,
    SystemError,
    InternalError,
    InvalidArgument,
    InvalidUsage,
    RemoteError,
    InProgress,
}

pub(super) fn describe(code: c_int) -> &'static CStr {
    const TEXTS: [&CStr; 9] = [
        c"no error",
        c"the GPU or its driver refused a call (ncclGetLastError says more)",
        c"the system refused a call (ncclGetLastError says more)",
        c"internal error in convoke (ncclGetLastError says more)",
        c"invalid argument (ncclGetLastError says more)",
        c"invalid usage (ncclGetLastError says more)",
        c"a remote rank failed, left or missed a deadline (ncclGetLastError says which)",
        c"in progress",
        c"timeout",
    ];
    usize::try_from(code).ok().and_then(|code| TEXTS.get(code)).unwrap_or(&c"unknown result code")
}

/// What an exported function yields, and how C sees it.
pub(super) trait Reply {
    type C;
    fn success(self) -> Self::C;
    fn failure(code: Code) -> Self::C;
}

impl Reply for () {
    type C = Code;

    fn success(self) -> Code {
        Code::Success
    }

    fn failure(code: Code) -> Code {
        code
    }
}

impl Reply for Code {
    type C = Code;

    fn success(self) -> Code {
        self
    }

    fn failure(code: Code) -> Code {
        code
    }
}

impl Reply for *const c_char {
    type C = Self;

    fn success(self) -> Self {
        self
    }

    fn failure(code: Code) -> Self {
        describe(code as c_int).as_ptr()
    }
}
