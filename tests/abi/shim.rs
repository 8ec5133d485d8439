//! `convoke shim` and `convoke run`, under programs that know only NCCL or RCCL.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::support::{Process, tools};

const CONVOKE: &str = env!("CARGO_BIN_EXE_convoke");
const AWKWARD: &str = "it's a \"folder\" $(false)";

#[test]
fn a_c_program_builds_through_pkg_config() {
    let (Some(mut pkg_config), Some(mut compiler)) = (tools::program("pkg-config"), tools::program("cc"))
    else {
        return;
    };
    let folder = scratch();
    let (shim, program) = (folder.path().join("a shim"), folder.path().join("sum"));
    lay_out(CONVOKE, &shim);
    pkg_config.env("PKG_CONFIG_PATH", shim.join("lib/pkgconfig")).args([
        "--cflags",
        "--libs",
        "nccl = 2.27.7",
    ]);
    // The compiler reads a file of flags with the quoting that pkg-config writes.
    fs::write(folder.path().join("flags"), Process::run(&mut pkg_config).success()).unwrap();
    Process::run(compiler.current_dir(&folder).arg(source("sum.c")).arg("@flags").arg("-o").arg(&program))
        .success();
    check_sum(&program);
}

#[test]
fn the_manuals_example_runs_as_the_manual_says() {
    let (Some(_), Some(_)) = (tools::program("pkg-config"), tools::program("cc")) else { return };
    let blocks: Vec<_> = include_str!("../../docs/c-api.md").split("```").collect();
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("example.c"), blocks[1].strip_prefix('c').unwrap()).unwrap();
    let script = format!("convoke() {{ \"$0\" \"$@\"; }}{}", blocks[3]);
    let mut shell = Command::new("sh");
    shell.current_dir(&folder).env_remove("LD_LIBRARY_PATH").args(["-ec", &script, CONVOKE]);
    assert!(Process::run(&mut shell).success().contains("the flags are 5"));
}

#[test]
fn a_cpp_program_builds_through_cmake() {
    let (Some(mut configure), Some(mut build)) = (tools::program("cmake"), tools::program("cmake")) else {
        return;
    };
    let folder = scratch();
    let (shim, output) = (folder.path().join("a shim"), folder.path().join("build"));
    lay_out(CONVOKE, &shim);
    Process::run(configure.env("CMAKE_PREFIX_PATH", &shim).arg("-S").arg(source("")).arg("-B").arg(&output))
        .success();
    Process::run(build.arg("--build").arg(&output)).success();
    check_sum(&output.join("on_nccl"));
    check_sum(&output.join("on_rccl"));
}

#[test]
fn rccls_cmake_target_brings_hip_along() {
    let Some(mut configure) = tools::program("cmake") else { return };
    let folder = scratch();
    let [shim, rocm, output] = ["shim", "rocm", "build"].map(|name| folder.path().join(name));
    lay_out(CONVOKE, &shim);
    install(Path::new("/bin/true"), &rocm.join("bin/hipcc"));
    fs::write(rocm.join("hip-config.cmake"), "add_library(hip::host INTERFACE IMPORTED)").unwrap();
    configure.env("CMAKE_PREFIX_PATH", std::env::join_paths([shim, rocm]).unwrap());
    let said = Process::run(configure.arg("-S").arg(source("")).arg("-B").arg(output)).success();
    assert!(said.contains("RCCL brings hip::host"), "{said}");
}

#[test]
fn the_loader_takes_a_shim_in_place_of_the_real_library() {
    let folder = scratch();
    let Some(program) = linked_to_a_decoy(folder.path(), "libnccl.so.2", "--enable-new-dtags") else {
        return;
    };
    let shim = folder.path().join("shim");
    lay_out(CONVOKE, &shim);
    let ended =
        Process::run(Command::new(program).arg("librccl.so.1").env("LD_LIBRARY_PATH", shim.join("lib")));
    assert_eq!(ended.output, "22707\n22707\n");
}

#[test]
fn run_beats_an_rpath_and_loads_one_copy_under_every_name() {
    for name in ["libnccl.so.2", "librccl.so.1"] {
        let folder = scratch();
        let Some(program) = linked_to_a_decoy(folder.path(), name, "--disable-new-dtags") else { return };
        assert_eq!(Process::run(&mut Command::new(&program)).output, "the decoy is loaded\n1\n");
        let names = ["libnccl.so.2", "libnccl.so", "librccl.so.1", "librccl.so"];
        let ended = Process::run(run(CONVOKE, folder.path()).arg(&program).args(names).arg(tools::library()));
        assert_eq!((ended.status.code(), ended.output), (Some(7), "22707\n".repeat(6)));
    }
}

#[test]
fn run_gives_the_newest_pytorch_convoke_and_no_other_nccl() {
    let Some(python) = tools::newest_python() else { return };
    let script = "import ctypes, torch.distributed
version = ctypes.c_int()
ctypes.CDLL(torch.__path__[0] + '/lib/libtorch_cuda.so').ncclGetVersion(ctypes.byref(version))
print('version', version.value, torch.distributed.is_nccl_available(), open('/proc/self/maps').read())";
    let folder = scratch();
    let mut command = run(CONVOKE, folder.path());
    // Lazy binding would hide a missing function until its first call.
    let said = Process::run(command.env("LD_BIND_NOW", "1").arg(python).args(["-c", script])).success();
    assert!(said.contains("version 22707 True") && !said.contains("nvidia/nccl/lib"), "{said}");
}

#[test]
fn run_leaves_the_version_line_to_a_program_that_uses_the_library() {
    let folder = scratch();
    assert_eq!(
        Process::run(run(CONVOKE, folder.path()).env("NCCL_DEBUG", "VERSION").arg("true")).success(),
        ""
    );
}

#[test]
fn run_passes_on_arguments_and_other_preloads_as_they_are() {
    let folder = scratch();
    let mut command = run(CONVOKE, folder.path());
    command.env("LD_PRELOAD", "libm.so.6").args([
        "sh",
        "-c",
        "echo \"$0|$1|${LD_PRELOAD##*:}\"",
        AWKWARD,
        "--help",
    ]);
    assert_eq!(Process::run(&mut command).success(), format!("{AWKWARD}|--help|libm.so.6\n"));

    let ended = Process::run(run(CONVOKE, folder.path()).arg("no-such-program"));
    assert!(!ended.status.success() && ended.output.contains("cannot run no-such-program"), "{ended}");
}

#[test]
fn run_offers_pytorch_an_entry_point_only_with_gloo() {
    let folder = scratch();
    let entry_points = |options: &[&str], autoload| {
        let script = "IFS=:; for path in $PYTHONPATH; do cat $path/*.dist-info/entry_points.txt; done";
        let mut command = Command::new(CONVOKE);
        command.env("XDG_CACHE_HOME", folder.path()).env("TORCH_DEVICE_BACKEND_AUTOLOAD", autoload);
        Process::run(command.env_remove("PYTHONPATH").arg("run").args(options).args(["sh", "-c", script]))
            .output
    };
    assert!(entry_points(&["--gloo", "--"], "1").contains("[torch.backends]"));
    assert!(!entry_points(&["--"], "1").contains("[torch.backends]"));
    assert!(entry_points(&["--gloo", "--"], "0").contains("TORCH_DEVICE_BACKEND_AUTOLOAD"));
}

#[test]
fn run_avoids_folders_that_cannot_be_preloaded_or_that_others_can_write() {
    let folder = tempfile::tempdir().unwrap();
    let stubs_with = |cache: &Path| {
        let mut command = run(CONVOKE, cache);
        let list =
            Process::run(command.env("HOME", folder.path()).args(["printenv", "LD_PRELOAD"])).success();
        Path::new(list.split(':').next().unwrap()).ancestors().nth(3).unwrap().to_owned()
    };
    let (cache, fallback) = (folder.path().join("cache"), folder.path().join(".cache"));
    assert!(stubs_with(&folder.path().join("a space")).starts_with(&fallback));
    let stubs = stubs_with(&cache);
    assert!(stubs.starts_with(&cache));
    fs::set_permissions(stubs, fs::Permissions::from_mode(0o777)).unwrap();
    assert!(stubs_with(&cache).starts_with(&fallback));
}

#[test]
fn an_installed_command_finds_its_library_and_a_bare_one_says_how_to_get_it() {
    let folder = scratch();
    let prefix = folder.path().join(AWKWARD);
    let (command, library) = (prefix.join("bin/convoke"), prefix.join("lib/libconvoke.so"));
    install(Path::new(CONVOKE), &command);
    let ended = Process::run(run(&command, folder.path()).arg("true"));
    assert!(!ended.status.success() && ended.output.contains("scripts/install"), "{ended}");

    install(&tools::library(), &library);
    let maps = Process::run(run(&command, folder.path()).args(["cat", "/proc/self/maps"])).success();
    assert!(maps.contains(library.to_str().unwrap()), "{maps}");
    lay_out(&command, &prefix);
    assert!(library.symlink_metadata().unwrap().is_file());
    assert_eq!(prefix.join("lib/libnccl.so.2").canonicalize().unwrap(), library);
}

#[test]
fn a_shim_replaces_an_older_shim_and_nothing_else() {
    let folder = scratch();
    let (header, real) =
        (folder.path().join("old/include/nccl.h"), folder.path().join("real/lib/libnccl.so.2"));
    lay_out(CONVOKE, &folder.path().join("old"));
    fs::write(&header, "old").unwrap();
    lay_out(CONVOKE, &folder.path().join("old"));
    assert_eq!(fs::read_to_string(header).unwrap(), include_str!("../../include/nccl.h"));

    fs::create_dir_all(real.parent().unwrap()).unwrap();
    fs::write(&real, "real").unwrap();
    let ended = Process::run(Command::new(CONVOKE).arg("shim").arg(folder.path().join("real")));
    assert!(!ended.status.success() && ended.output.contains("libnccl.so.2 exists"), "{ended}");
    assert_eq!(fs::read_to_string(real).unwrap(), "real");
}

fn scratch() -> TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

fn source(name: &str) -> PathBuf {
    tools::project_dir().join("tests/abi/shim").join(name)
}

/// A link, since a file that this process has just written may still be open in another test's child.
fn install(from: &Path, to: &Path) {
    fs::create_dir_all(to.parent().unwrap()).unwrap();
    fs::hard_link(from, to).unwrap();
}

fn lay_out(convoke: impl AsRef<Path>, shim: &Path) {
    Process::run(Command::new(convoke.as_ref()).arg("shim").arg(shim)).success();
}

fn run(convoke: impl AsRef<Path>, cache: &Path) -> Command {
    let mut command = Command::new(convoke.as_ref());
    command.env("XDG_CACHE_HOME", cache).args(["run", "--"]);
    command
}

fn check_sum(program: &Path) {
    let output =
        Process::run(Command::new(program).env("CONVOKE_DEVICE", "host").env_remove("LD_LIBRARY_PATH"))
            .success();
    assert!(output.contains("the sum is 42"), "{output}");
}

/// A program that finds a decoy named `soname` through `DT_RUNPATH` or `DT_RPATH`, as `tags` chooses.
fn linked_to_a_decoy(folder: &Path, soname: &str, tags: &str) -> Option<PathBuf> {
    let mut library = tools::program("cc")?;
    library.current_dir(folder).arg(source("decoy.c")).args(["-shared", "-fPIC", "-o", soname]);
    Process::run(library.arg(format!("-Wl,-soname,{soname}"))).success();
    let mut program = tools::program("cc")?;
    program.current_dir(folder).arg(source("versions.c")).args([soname, "-ldl", "-o", "versions"]);
    Process::run(program.arg(format!("-Wl,{tags},-rpath,$ORIGIN"))).success();
    Some(folder.join("versions"))
}
