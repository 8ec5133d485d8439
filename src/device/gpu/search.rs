//! Where a vendor's library may be. Reads folders and the list of loaded objects; loads nothing.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use super::Vendor;

/// The names to try, newest first.
const HIP_NAMES: &[&str] = &["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5", "libamdhip64.so"];
const CUDA_NAMES: &[&str] = &["libcuda.so.1", "libcuda.so"];

/// The libraries to try, best first.
///
/// A copy that is already loaded is the only candidate: it owns the caller's streams and buffers.
pub(super) fn candidates(vendor: Vendor) -> Vec<PathBuf> {
    if let Some(path) = resident(vendor) {
        return vec![path];
    }
    match vendor {
        Vendor::Cuda => CUDA_NAMES.iter().map(PathBuf::from).collect(),
        Vendor::Hip => {
            let variable = |name: &str| env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from);
            hip_candidates(Path::new("/"), variable)
        }
    }
}

/// The copy of the library that the process has loaded. Wheels rename theirs, as in `libamdhip64-1f2e.so`.
pub(super) fn resident(vendor: Vendor) -> Option<PathBuf> {
    let stem = stem(vendor);
    let names = [format!("{stem}.so"), format!("{stem}-")];
    loaded_objects().into_iter().find(|path| names.iter().any(|name| is_named(path, name)))
}

/// Whether the process has loaded the library, or `libcudart`, which loads the driver only when it must.
pub(super) fn is_in_use(vendor: Vendor) -> bool {
    loaded_objects().iter().any(|path| is_named(path, stem(vendor)))
}

fn stem(vendor: Vendor) -> &'static str {
    match vendor {
        Vendor::Hip => "libamdhip64",
        Vendor::Cuda => "libcuda",
    }
}

/// The copies of HIP that the user names, then the dynamic linker's, then those that ROCm and Python's
/// packages have put under `root`.
fn hip_candidates(root: &Path, variable: impl Fn(&str) -> Option<PathBuf>) -> Vec<PathBuf> {
    let environments = || ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(&variable);
    let folders = |prefix: PathBuf| ["lib", "lib64"].map(|folder| prefix.join(folder));
    let named = ["ROCM_PATH", "HIP_PATH"].into_iter().filter_map(&variable).flat_map(folders);
    let rocm =
        [root.join("opt/rocm")].into_iter().chain(versions(&root.join("opt"), "rocm-")).chain(environments());

    let pythons = environments().chain(variable("HOME").map(|home| home.join(".local")));
    let pythons = pythons.chain([root.join("usr/local"), root.join("usr")]);
    let wheels = pythons
        .flat_map(|prefix| versions(&prefix.join("lib"), "python3"))
        .flat_map(|python| ["site-packages", "dist-packages"].map(|folder| python.join(folder)))
        .flat_map(|packages| ["torch/lib", "_rocm_sdk_core/lib"].map(|folder| packages.join(folder)));

    let library = |folder: PathBuf| HIP_NAMES.iter().map(|name| folder.join(name)).find(|path| path.exists());
    let installed = rocm.flat_map(folders).chain(wheels).filter_map(library);
    named.filter_map(library).chain(HIP_NAMES.iter().map(PathBuf::from)).chain(installed).collect()
}

/// The entries of `folder` whose names are `prefix` and a version, newest first.
fn versions(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut found: Vec<_> = entries.filter(|path| is_named(path, prefix)).collect();
    found.sort_by_cached_key(|path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let numbers = name.split(|c: char| !c.is_ascii_digit()).filter_map(|number| number.parse().ok());
        std::cmp::Reverse(numbers.collect::<Vec<u32>>())
    });
    found
}

fn is_named(path: &Path, prefix: &str) -> bool {
    path.file_name().is_some_and(|name| name.as_bytes().starts_with(prefix.as_bytes()))
}

/// The shared objects of this process, in the order in which they were loaded.
fn loaded_objects() -> Vec<PathBuf> {
    unsafe extern "C" fn note(object: *mut libc::dl_phdr_info, _: usize, paths: *mut c_void) -> c_int {
        // SAFETY: the linker lends `object` and its name for this call; `paths` is the vector below.
        unsafe {
            if !(*object).dlpi_name.is_null() {
                let name = OsStr::from_bytes(CStr::from_ptr((*object).dlpi_name).to_bytes());
                (*paths.cast::<Vec<PathBuf>>()).push(name.into());
            }
        }
        0
    }
    let mut paths = Vec::<PathBuf>::new();
    // SAFETY: `note` gets the pointer that it expects, and keeps nothing.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut paths).cast()) };
    paths
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_variables_come_first_then_the_linker_then_opt_by_version_then_wheels() {
        let root = tempfile::tempdir().unwrap();
        let wanted = [
            "chosen/lib/libamdhip64.so.5",
            "second/lib/libamdhip64.so.7",
            "opt/rocm/lib/libamdhip64.so.6",
            "opt/rocm-6.10.0/lib/libamdhip64.so.6",
            "opt/rocm-6.9.1/lib64/libamdhip64.so.6",
            "venv/lib/python3.12/site-packages/torch/lib/libamdhip64.so",
        ]
        .map(|path| root.path().join(path));
        for path in &wanted {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, "").unwrap();
        }
        let variable = |name: &str| match name {
            "ROCM_PATH" => Some(root.path().join("chosen")),
            "HIP_PATH" => Some(root.path().join("second")),
            "VIRTUAL_ENV" => Some(root.path().join("venv")),
            _ => None,
        };
        let by_name: Vec<_> = HIP_NAMES.iter().map(PathBuf::from).collect();
        assert_eq!(hip_candidates(root.path(), variable), [&wanted[..2], &by_name, &wanted[2..]].concat());
    }

    #[test]
    fn the_c_library_is_among_the_loaded_objects() {
        assert!(loaded_objects().iter().any(|path| is_named(path, "libc.so")));
    }
}
