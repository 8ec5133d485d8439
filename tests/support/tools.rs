//! The built library, and what tests need from outside the project.
//!
//! A function that gives `None` has reported the test as skipped, so its caller just returns.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::{Process, skip, stand_in};

/// The root of the source tree.
pub fn project_dir() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// The `libconvoke.so` that cargo built along with this test.
pub fn library() -> PathBuf {
    let library = env::current_exe().unwrap().with_file_name("libconvoke.so");
    assert!(library.exists(), "{} is missing", library.display());
    library
}

/// Compiles a C client against `include/` and [`library`], which it then finds by itself. `source` is
/// relative to the project's root; `flags` go last.
#[track_caller]
pub fn compile_c(source: impl AsRef<Path>, program: &Path, flags: &[&str]) -> Option<()> {
    let (mut command, library) = (self::program("cc")?, library());
    let folder = library.parent().unwrap();
    command.current_dir(project_dir()).args(["-g", "-O1", "-Wall", "-Werror", "-pthread", "-Iinclude"]);
    command.arg(source.as_ref()).arg("-o").arg(program).arg("-L").arg(folder).arg("-lconvoke");
    // Unlike DT_RUNPATH, DT_RPATH comes before cargo's LD_LIBRARY_PATH, which may hold an older build.
    command.args(["-Wl,--disable-new-dtags", "-Xlinker", "-rpath", "-Xlinker"]).arg(folder).args(flags);
    Process::run(&mut command).success();
    Some(())
}

/// The variables that give a child the stand-in's GPUs, and no others.
pub fn stand_in_env() -> Option<[(&'static str, String); 2]> {
    program("c++")?;
    let folder = stand_in::library_dir().display().to_string();
    Some([("LD_LIBRARY_PATH", folder), ("CONVOKE_DEVICE", "hip".into())])
}

/// A command for the program `name` on the `PATH`.
#[track_caller]
pub fn program(name: &str) -> Option<Command> {
    let found =
        env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|dir| dir.join(name).is_file());
    if !found {
        skip(format_args!("{name} is not installed"));
    }
    found.then(|| Command::new(name))
}

/// The prefix of a HIP 6 installation.
#[track_caller]
pub fn hip6() -> Option<PathBuf> {
    installed("CONVOKE_TEST_HIP6", "hip6")
}

/// NCCL's own `nccl.h`.
#[track_caller]
pub fn nccl_header() -> Option<PathBuf> {
    installed("CONVOKE_TEST_NCCL_HEADER", "nccl/nccl.h")
}

/// The `libnccl.so.2` of NCCL's newest wheel.
#[track_caller]
pub fn nccl_library() -> Option<PathBuf> {
    installed("CONVOKE_TEST_NCCL_LIBRARY", "nccl/libnccl.so.2")
}

/// A Python interpreter that has PyPI's newest torch, in its CUDA build.
#[track_caller]
pub fn newest_python() -> Option<PathBuf> {
    installed("CONVOKE_TEST_PYTHON_NEWEST", "python-newest/bin/python")
}

/// A Python interpreter that has torch.
#[track_caller]
pub fn python() -> Option<PathBuf> {
    installed("CONVOKE_TEST_PYTHON", "python/bin/python")
}

#[track_caller]
fn installed(variable: &str, default: &str) -> Option<PathBuf> {
    let path =
        env::var_os(variable).map_or_else(|| project_dir().join("target/tools").join(default), PathBuf::from);
    if !path.exists() {
        skip(format_args!("{} is missing; {variable} can name another place", path.display()));
    }
    path.exists().then_some(path)
}
