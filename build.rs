//! Compiles the kernels for each GPU target and embeds the results, through `$OUT_DIR/code.rs`.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `CONVOKE_GPU_ARCHS` | The targets: a comma list such as `gfx1030,gfx11-generic,cuda`, or `none`. |
//! | `CONVOKE_KERNEL_CACHE` | A folder in which builds share compiled kernels. |
//!
//! Tests find the results in the folder `env!("CONVOKE_CODE_DIR")`, as `gfx1030.hsaco`, `cuda.ptx`
//! and so on. A machine without a GPU compiler gets a warning and a library for host ranks.

#![allow(clippy::disallowed_methods, reason = "a build script's threads are not the library's")]

#[path = "src/device/gpu/info/architecture.rs"]
mod architecture;
#[path = "build/cache.rs"]
mod cache;
#[path = "build/compiler.rs"]
mod compiler;
#[path = "build/ptx.rs"]
mod ptx;
#[path = "build/rdna2.rs"]
mod rdna2;
#[path = "build/target.rs"]
mod target;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Mutex;
use std::{env, fs, thread};

use cache::Cache;
use compiler::Compiler;
use target::{Selection, Target};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const KERNELS: &str = "kernels";
const SOURCE: &str = "kernels/kernels.cc";

fn main() -> ExitCode {
    set_link_arguments();
    match embed_kernels() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

/// The library has no SONAME, so that one file can answer to NCCL's name, RCCL's and its own.
fn set_link_arguments() {
    // Exit hooks and proxies outlive `dlclose`, so their code must stay mapped.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    // Our calls to our own `nccl*` functions must not reach another NCCL in the process.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-Bsymbolic-functions");
}

fn embed_kernels() -> Result<()> {
    println!("cargo::rerun-if-changed={KERNELS}");
    println!("cargo::rerun-if-env-changed={}", target::SETTING);

    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("cargo did not set OUT_DIR")?);
    let folder = out.join("code");
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir(&folder)?;
    println!("cargo::rustc-env=CONVOKE_CODE_DIR={}", folder.display());

    let selection = Selection::from_env()?;
    let compilers = if selection.targets.is_empty() { Vec::new() } else { Compiler::find_all() };
    let jobs = assign(&selection, &compilers, &out)?;
    let original = jobs.iter().find(|job| job.target.name() == rdna2::ORIGINAL);
    let (copies, compiled): (Vec<_>, Vec<_>) =
        jobs.iter().partition(|job| original.is_some() && rdna2::is_copy(job.target.name()));
    compile(&compiled, &folder)?;
    if let Some(original) = original {
        let path = |job: &Job| folder.join(job.target.file_name());
        copies.iter().try_for_each(|copy| rdna2::copy(&path(original), copy.target.name(), &path(copy)))?;
    }
    fs::write(out.join("code.rs"), listing(&jobs))?;
    Ok(())
}

struct Job<'a> {
    target: &'a Target,
    compiler: &'a Compiler,
}

/// Gives each target the first compiler that can build it, and warns of a vendor that gets none.
fn assign<'a>(selection: &'a Selection, compilers: &'a [Compiler], scratch: &Path) -> Result<Vec<Job<'a>>> {
    let compiler_for = |target: &Target| compilers.iter().find(|c| c.supports(target, scratch));
    let mut jobs = Vec::new();
    let mut missing = Vec::new();
    for target in &selection.targets {
        match compiler_for(target) {
            Some(compiler) => jobs.push(Job { target, compiler }),
            None => missing.push(target),
        }
    }

    if let Some(first) = missing.iter().find(|target| **target != &Target::Cuda).map(|target| target.name()) {
        // A compiler that builds for one AMD card and not for another is too old for it. A default build
        // leaves such a card out quietly: its owner learns at start-up which compiler it takes.
        match compiler_for(&Target::Amd(rdna2::ORIGINAL.into())) {
            None => warn_of_missing("AMD GPUs", &architecture::compiler_for(first)),
            Some(compiler) if selection.is_explicit => {
                let (setting, remedy) = (target::SETTING, architecture::compiler_for(first));
                return Err(format!(
                    "{setting} names {first}, which {compiler} cannot build. Install {remedy}"
                )
                .into());
            }
            Some(_) => {}
        }
    }
    if missing.contains(&&Target::Cuda) {
        warn_of_missing("NVIDIA GPUs", "clang 19 or later (clang-19), or the CUDA toolkit");
    }
    Ok(jobs)
}

fn warn_of_missing(gpus: &str, packages: &str) {
    println!(
        "cargo::warning=no compiler for {gpus}: host ranks will work, ranks on these GPUs will \
         not. Install {packages}, then run `cargo clean -p convoke`."
    );
    // A compiler from the package manager is then noticed even without the clean.
    println!("cargo::rerun-if-changed=/usr/bin");
}

/// Runs the jobs, as many at once as cargo allows.
fn compile(jobs: &[&Job], folder: &Path) -> Result<()> {
    if jobs.is_empty() {
        return Ok(());
    }
    let cache = Cache::from_env(Path::new(KERNELS))?;
    let queue = Mutex::new(jobs.iter());
    let next = || queue.lock().expect("no worker panics with the lock").next();
    let work = || -> Result<()> {
        while let Some(Job { target, compiler }) = next() {
            let output = folder.join(target.file_name());
            cache.provide(&compiler.recipe(target), &output, || {
                compiler.compile(target, Path::new(SOURCE), &output)
            })?;
        }
        Ok(())
    };
    let workers = env::var("NUM_JOBS").ok().and_then(|n| n.parse().ok()).unwrap_or(1);
    thread::scope(|scope| {
        let workers: Vec<_> = (0..jobs.len().min(workers)).map(|_| scope.spawn(work)).collect();
        workers.into_iter().try_for_each(|worker| worker.join().expect("a worker panicked"))
    })
}

/// The text of `code.rs`.
fn listing(jobs: &[Job]) -> String {
    let mut ptx = "None".to_owned();
    let mut amd = String::new();
    for Job { target, .. } in jobs {
        let path = format!(r#"concat!(env!("CONVOKE_CODE_DIR"), "/{}")"#, target.file_name());
        match target {
            Target::Cuda => ptx = format!(r#"Some(concat!(include_str!({path}), "\0").as_bytes())"#),
            Target::Amd(name) => {
                amd += &format!("        ({name:?}, &Aligned(*include_bytes!({path})).0),\n");
            }
        }
    }
    if !amd.is_empty() {
        amd = format!("{{\n    #[repr(C, align(64))]\n    struct Aligned<T>(T);\n    &[\n{amd}    ]\n}}");
    }
    let amd = if amd.is_empty() { "&[]" } else { &amd };
    format!(
        "/// The kernels for NVIDIA GPUs, as PTX that ends in a NUL.\n\
         pub(crate) static PTX: Option<&[u8]> = {ptx};\n\n\
         /// The kernels for AMD GPUs: each architecture with its code object.\n\
         pub(crate) static AMD: &[(&str, &[u8])] = {amd};\n"
    )
}
