//! The GPUs to build for, and the setting that chooses them.

use std::env;

use crate::Result;
use crate::architecture::covered_by;

pub const SETTING: &str = "CONVOKE_GPU_ARCHS";

/// RCCL's targets and those of AMD's wheels, with the rest of RDNA2.
const DEFAULT: &str = "cuda,gfx906,gfx908,gfx90a,gfx942,gfx950,\
                       gfx1030,gfx1031,gfx1032,gfx1033,gfx1034,gfx1035,gfx1036,\
                       gfx1100,gfx1101,gfx1102,gfx1103,gfx1150,gfx1151,gfx1152,gfx1153,\
                       gfx1200,gfx1201,gfx1250";

pub struct Selection {
    pub targets: Vec<Target>,
    /// Whether the user named the targets.
    pub is_explicit: bool,
}

impl Selection {
    pub fn from_env() -> Result<Self> {
        let setting = env::var_os(SETTING).unwrap_or_default();
        let setting = setting.to_string_lossy();
        let list = match setting.trim() {
            "" => DEFAULT,
            "none" => "",
            list => list,
        };
        let mut targets = Vec::new();
        for name in list.split([',', ';', ' ']).filter(|name| !name.is_empty()) {
            let target = Target::parse(name)?;
            if !targets.contains(&target) {
                targets.push(target);
            }
        }
        Ok(Self { targets, is_explicit: !setting.trim().is_empty() })
    }
}

#[derive(PartialEq)]
pub enum Target {
    /// Every NVIDIA GPU from Volta on: the driver compiles our PTX for the card.
    Cuda,
    /// One AMD architecture, such as `gfx1030`, or a generic target, such as `gfx10-3-generic`.
    Amd(String),
}

impl Target {
    fn parse(name: &str) -> Result<Self> {
        let is_model = |model: &str| {
            (3..=4).contains(&model.len())
                && model.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
        };
        if name == "cuda" {
            Ok(Self::Cuda)
        } else if name.strip_prefix("gfx").is_some_and(is_model) || !covered_by(name).is_empty() {
            Ok(Self::Amd(name.to_owned()))
        } else {
            Err(format!(
                "{SETTING} has `{name}`: give a comma list of AMD architectures (such as gfx1030, \
                 without features), generic targets (such as gfx10-3-generic) and `cuda` (every NVIDIA \
                 GPU), or `none` alone"
            )
            .into())
        }
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Cuda => "cuda",
            Self::Amd(name) => name,
        }
    }

    pub fn file_name(&self) -> String {
        match self {
            Self::Cuda => "cuda.ptx".to_owned(),
            Self::Amd(name) => format!("{name}.hsaco"),
        }
    }
}

/// The code object version that the oldest HIP for `architecture` loads.
///
/// Version 4 loads from ROCm 4.1 on, and is the newest that early HIP 5 takes. Cards that came
/// after version 5 was in use get that. Generic targets exist only in version 6.
pub fn code_object_version(architecture: &str) -> u32 {
    if !covered_by(architecture).is_empty() {
        return 6;
    }
    let is_old = ["gfx8", "gfx90", "gfx10", "gfx110"].iter().any(|f| architecture.starts_with(f));
    if is_old { 4 } else { 5 }
}
