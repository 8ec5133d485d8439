//! Builds the stand-in HIP runtime of `tests/stand_in`, whose `settings.h` says how to steer it.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::{env, io};

const COMPILER: &str = "c++";
const FLAGS: &str = "-std=c++17 -O2 -g1 -ffp-contract=off -fno-strict-aliasing -fcf-protection=none \
                     -fvisibility=hidden -fPIC -pthread -DCONVOKE_STAND_IN";
const FILE_NAME: &str = "libamdhip64.so.6";
const OTHER_NAME: &str = "libamdhip64.so.7";

/// A folder, for `LD_LIBRARY_PATH`, that holds the stand-in under HIP's names.
///
/// The first call after a change to its sources or the kernels' builds it, while other tests wait.
pub fn library_dir() -> PathBuf {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    FOLDER.get_or_init(|| provide().expect("cannot build the stand-in runtime")).clone()
}

fn provide() -> io::Result<PathBuf> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let folders = [root.join("tests/stand_in"), root.join("kernels")];
    let cache = cache_dir()?;
    fs::create_dir_all(&cache)?;
    let lock = File::create(cache.join("lock"))?;
    lock.lock()?;

    let finished = cache.join(fingerprint(&folders)?);
    if !finished.exists() {
        // The rename keeps an interrupted build from passing for a finished one.
        let partial = cache.join("partial");
        if partial.exists() {
            fs::remove_dir_all(&partial)?;
        }
        fs::create_dir(&partial)?;
        build(&folders, &partial)?;
        fs::rename(partial, &finished)?;
    }
    // A process that another test forks meanwhile would otherwise keep the lock.
    lock.unlock()?;
    Ok(finished)
}

/// A place in cargo's target folder, for unit tests too, which have no `CARGO_TARGET_TMPDIR`.
fn cache_dir() -> io::Result<PathBuf> {
    let folder = match option_env!("CARGO_TARGET_TMPDIR") {
        Some(folder) => folder.into(),
        None => env::current_exe()?.with_file_name("../../tmp"),
    };
    Ok(folder.join("stand_in"))
}

fn fingerprint(folders: &[PathBuf]) -> io::Result<String> {
    let mut hasher = DefaultHasher::new();
    FLAGS.hash(&mut hasher);
    for folder in folders {
        for file in files_in(folder)? {
            (file.file_name(), fs::read(&file)?).hash(&mut hasher);
        }
    }
    Ok(format!("{:016x}", hasher.finish()))
}

fn build([stand_in, kernels]: &[PathBuf; 2], output: &Path) -> io::Result<()> {
    let compiler = || {
        let mut command = Command::new(COMPILER);
        command.args(FLAGS.split(' ')).current_dir(output);
        command.arg("-iquote").arg(stand_in).arg("-iquote").arg(kernels);
        command
    };

    // The runtime is one translation unit and the kernels another, compiled side by side.
    let kernels_source = stand_in.join("kernel_table.cc");
    let mut sources = files_in(stand_in)?;
    sources.retain(|file| file.extension().is_some_and(|e| e == "cc") && *file != kernels_source);
    let includes: String = sources.iter().map(|file| format!("#include \"{}\"\n", file.display())).collect();
    fs::write(output.join("runtime.cc"), includes)?;
    run_all([compiler().arg("-c").arg(kernels_source), compiler().args(["-c", "runtime.cc"])])?;

    let soname = format!("-Wl,-soname,{FILE_NAME},-z,defs");
    run_all([compiler().args(["-shared", "runtime.o", "kernel_table.o", &soname, "-o", FILE_NAME])])?;
    symlink(FILE_NAME, output.join(OTHER_NAME))
}

fn run_all<const N: usize>(commands: [&mut Command; N]) -> io::Result<()> {
    for status in commands.map(Command::spawn).map(|child| child?.wait()) {
        let status = status.map_err(|error| io::Error::other(format!("cannot run {COMPILER}: {error}")))?;
        if !status.success() {
            return Err(io::Error::other(format!("{COMPILER} failed ({status})")));
        }
    }
    Ok(())
}

fn files_in(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    files.retain(|path| path.is_file());
    files.sort();
    Ok(files)
}
