//! Makes nvcc's PTX acceptable to drivers that are older than the toolkit.
//!
//! nvcc stamps PTX with its own release's version, and a driver refuses any version that is newer than
//! itself, even under minor-version compatibility. Cubins would do within one major release only, and
//! only for the GPUs that the toolkit knows. The kernels need nothing that is newer than [`VERSION`], so
//! their PTX is stamped with that, as clang's is.

/// The PTX version of CUDA 11.8, which is the oldest driver that convoke runs on.
pub const VERSION: &str = "7.8";

/// A hint that came with PTX 8.3: which bytes of the next load are used.
const NEWER_HINT: &str = ".pragma \"used_bytes_mask ";

/// `ptx` as a module of [`VERSION`]. The assembler has to confirm that it is one.
pub fn restamp(ptx: &str) -> String {
    let lines = ptx.lines().filter(|line| !line.trim_start().starts_with(NEWER_HINT));
    let stamp = format!(".version {VERSION}");
    lines.flat_map(|line| [if line.starts_with(".version ") { &stamp } else { line }, "\n"]).collect()
}
