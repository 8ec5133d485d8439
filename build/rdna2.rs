//! gfx1030 to gfx1036 have one instruction set, and clang gives them the same code. So the kernels are
//! compiled once, and each architecture gets a copy with its own name.

use std::fs;
use std::path::Path;

use crate::Result;

/// The architecture that is compiled.
pub const ORIGINAL: &str = "gfx1030";

/// The others, with their `EF_AMDGPU_MACH` numbers.
const COPIES: [(&str, u8); 6] = [
    ("gfx1031", 0x37),
    ("gfx1032", 0x38),
    ("gfx1033", 0x39),
    ("gfx1034", 0x3e),
    ("gfx1035", 0x3d),
    ("gfx1036", 0x45),
];

/// Where that number is in a code object: the low byte of the ELF header's `e_flags`.
const MACHINE_AT: usize = 48;

pub fn is_copy(architecture: &str) -> bool {
    COPIES.iter().any(|(name, _)| *name == architecture)
}

/// Writes the code object of `architecture` to `output`, given that of [`ORIGINAL`].
pub fn copy(original: &Path, architecture: &str, output: &Path) -> Result<()> {
    let (_, machine) =
        COPIES.iter().find(|(name, _)| *name == architecture).ok_or("not an RDNA2 architecture")?;
    let mut code = fs::read(original)?;
    // The metadata names the target too.
    let [old, new] = [ORIGINAL, architecture].map(|name| format!("amdgcn-amd-amdhsa--{name}"));
    let at = code.windows(old.len()).position(|bytes| bytes == old.as_bytes());
    let at = at.ok_or_else(|| format!("{} does not name {old}", original.display()))?;
    code[at..][..new.len()].copy_from_slice(new.as_bytes());
    code[MACHINE_AT] = *machine;
    Ok(fs::write(output, code)?)
}
