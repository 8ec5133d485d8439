//! Functions that clients import and convoke does not offer. They exist so that those clients load.
//!
//! None looks at its arguments, so none declares any: in the C calling conventions of our targets the
//! caller clears them away.

use std::convert::Infallible;
use std::ffi::c_int;

use super::boundary::{Code, Reply, enter, export};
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

/// `ncclCommDump(ncclComm_t, std::unordered_map<std::string, std::string>&)`, which has C++ linkage.
#[unsafe(export_name = "_Z12ncclCommDumpP8ncclCommRSt13unordered_mapINSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEES7_St4hashIS7_ESt8equal_toIS7_ESaISt4pairIKS7_S7_EEE")]
extern "C" fn dump() -> Code {
    enter::<()>(|| Err(error!(InvalidUsage, "convoke does not offer ncclCommDump")))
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
