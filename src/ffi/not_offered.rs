//! Functions that clients import and convoke does not offer. They exist so that those clients load.
//!
//! None looks at its arguments, so none declares any: in the C calling conventions of our targets the
//! caller clears them away.

use std::convert::Infallible;
use std::ffi::c_int;

use super::boundary::{Code, Reply, export};
use super::group;
use crate::error::{Result, error};

macro_rules! not_offered {
    ($($reply:ty, $feature:literal: $($name:ident)*;)*) => {
        export! {$($(
            fn $name() -> Result<$reply> {
                group::take_part(|| Err(error!(InvalidUsage, "convoke does not offer {}: it has no {}", stringify!($name), $feature)))
            }
        )*)*}
    };
}

not_offered! {
    (), "device-side API":
        ncclCommQueryProperties ncclDevCommCreate ncclDevCommDestroy
        ncclGetLsaDevicePointer ncclGetLsaMultimemDevicePointer ncclGetPeerDevicePointer;
    NoTeam, "device-side API": ncclTeamLsa ncclTeamWorld;
    (), "one-sided calls": ncclPutSignal ncclSignal ncclWaitSignal;
    (), "suspension of communicators": ncclCommMemStats ncclCommResume ncclCommSuspend;
}

/// The reply of a function that returns an `ncclTeam_t` and so cannot return a code: a team of no ranks.
struct NoTeam(Infallible);

#[derive(Default)]
#[repr(C)]
struct Team {
    ranks: c_int,
    rank: c_int,
    stride: c_int,
}

impl Reply for NoTeam {
    type C = Team;

    fn success(self) -> Team {
        match self.0 {}
    }

    fn failure(_: Code) -> Team {
        Team::default()
    }
}
