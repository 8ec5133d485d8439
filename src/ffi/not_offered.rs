//! Functions of NCCL and RCCL that convoke does not offer. They exist so that a client that imports them loads.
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
        ncclGetLsaDevicePointer ncclGetLsaMultimemDevicePointer ncclGetMultimemDevicePointer
        ncclGetPeerDevicePointer ncclGetCftDeviceLeInfo ncclGetMultimemDeviceLeInfo ncclGetPeerDeviceLeInfo
        ncclGinBarrierCreateRequirement ncclGinInboxA2ACreateRequirement ncclGinOutboxCreateRequirement
        ncclLLA2ACreateRequirement ncclLsaBarrierCreateRequirement;
    NoTeam, "device-side API": ncclTeamCft ncclTeamCftMultimem ncclTeamLsa ncclTeamRail ncclTeamWorld;
    NoNumber, "device-side API": ncclLLA2ACalcSlots ncclTeamRankToLsa ncclTeamRankToWorld;
    (), "one-sided calls": ncclPutSignal ncclSignal ncclWaitSignal;
    (), "registry of parameters":
        ncclParamBind ncclParamDumpAll ncclParamGet ncclParamGetAllParameterKeys ncclParamGetParameter
        ncclParamGetStr ncclParamGetI8 ncclParamGetI16 ncclParamGetI32 ncclParamGetI64
        ncclParamGetU8 ncclParamGetU16 ncclParamGetU32 ncclParamGetU64;
    (), "MSCCL algorithms": mscclLoadAlgo mscclRunAlgo mscclUnloadAlgo;
}

/// The reply of a function that returns a rank or a count, and so cannot return a code: -1.
struct NoNumber(Infallible);

impl Reply for NoNumber {
    type C = c_int;

    fn success(self) -> c_int {
        match self.0 {}
    }

    fn failure(_: Code) -> c_int {
        -1
    }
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
