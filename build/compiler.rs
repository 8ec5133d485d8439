//! Finds the machine's GPU compilers and runs them.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fmt, fs};

use crate::architecture::{OLDEST_CLANG, first_clang};
use crate::target::{Target, code_object_version};
use crate::{Result, ptx};

const NEWEST_CLANG: u32 = 30;
/// Volta brought the memory model that the kernels rely on.
const OLDEST_SM: u32 = 70;

// The floating-point flags make every device give the host's bits: no fused multiply-add, no
// flushed denormals, correctly rounded division.
const CLANG_FLAGS: &str = "-std=c++17 -O3 --cuda-device-only -nogpuinc -nogpulib \
                           -ffp-contract=off -fno-gpu-flush-denormals-to-zero";
const CLANG_AMD_FLAGS: &str = "-x hip --no-gpu-bundle-output \
                               -fhip-fp32-correctly-rounded-divide-sqrt";
const CLANG_NVIDIA_FLAGS: &str = "-x cuda -S -Wno-unknown-cuda-version";
const NVCC_FLAGS: &str = "-x cu -ptx -std=c++17 -O3 -fmad=false -ftz=false -prec-div=true \
                          -Wno-deprecated-gpu-targets";

pub struct Compiler {
    program: PathBuf,
    /// What `--version` printed.
    version: String,
    kind: Kind,
}

enum Kind {
    Clang { major: u32 },
    RocmClang { major: u32 },
    Nvcc { oldest_sm: u32 },
}

impl Compiler {
    /// Every compiler present, the preferred first.
    pub fn find_all() -> Vec<Self> {
        let numbered = (OLDEST_CLANG..=NEWEST_CLANG).map(|major| format!("clang-{major}"));
        let clangs = numbered.chain(["clang".into()]).filter_map(|name| Self::clang(name.into()));
        let rocm = locations("amdclang", ["ROCM_PATH", "HIP_PATH"], "/opt/rocm", "llvm/bin/clang");
        let nvcc = locations("nvcc", ["CUDA_HOME", "CUDA_PATH"], "/usr/local/cuda", "bin/nvcc");
        clangs.chain(rocm.filter_map(Self::rocm_clang)).chain(nvcc.filter_map(Self::nvcc)).collect()
    }

    fn clang(program: PathBuf) -> Option<Self> {
        let major = major_version(&program).filter(|&major| major >= OLDEST_CLANG)?;
        Self::new(program, Kind::Clang { major })
    }

    fn rocm_clang(program: PathBuf) -> Option<Self> {
        let major = major_version(&program)?;
        Self::new(program, Kind::RocmClang { major })
    }

    fn nvcc(program: PathBuf) -> Option<Self> {
        let oldest_sm = ask(&program, "--list-gpu-arch")?
            .lines()
            .filter_map(|line| line.trim().strip_prefix("compute_")?.parse().ok())
            .filter(|&sm| sm >= OLDEST_SM)
            .min()?;
        Self::new(program, Kind::Nvcc { oldest_sm })
    }

    fn new(program: PathBuf, kind: Kind) -> Option<Self> {
        Some(Self { version: ask(&program, "--version")?, program, kind })
    }

    /// Whether an empty file builds for `target`. That takes the back end, a release that knows the
    /// architecture, and for AMD the matching lld.
    pub fn supports(&self, target: &Target, scratch: &Path) -> bool {
        let source = scratch.join("empty.cc");
        self.flags(target).is_some()
            && fs::write(&source, "").is_ok()
            && self.compile(target, &source, &scratch.join("empty.out")).is_ok()
    }

    pub fn compile(&self, target: &Target, source: &Path, output: &Path) -> Result<()> {
        let name = target.name();
        let flags = self.flags(target).ok_or_else(|| format!("{self} cannot build for {name}"))?;
        self.run(&flags, source, output)?;
        match self.kind {
            Kind::Nvcc { oldest_sm } => self.suit_older_drivers(output, oldest_sm),
            Kind::Clang { .. } | Kind::RocmClang { .. } => Ok(()),
        }
    }

    /// Restamps the PTX in the file `path`. nvcc's assembler refuses whatever is newer than a module's stamp.
    fn suit_older_drivers(&self, path: &Path, sm: u32) -> Result<()> {
        let (restamped, cubin) = (path.with_extension("old.ptx"), path.with_extension("cubin"));
        fs::write(&restamped, ptx::restamp(&fs::read_to_string(path)?))?;
        let flags = format!("-cubin -arch=sm_{sm} -Xptxas -O0 -Wno-deprecated-gpu-targets");
        if let Err(error) = self.run(&flags, &restamped, &cubin) {
            let why = error.to_string().lines().nth(1).unwrap_or_default().to_owned();
            println!(
                "cargo::warning=the kernels will need a driver as new as {self}, unless they are built \
                 with clang {OLDEST_CLANG} or later: {why}"
            );
            return Ok(fs::remove_file(restamped)?);
        }
        fs::remove_file(cubin)?;
        Ok(fs::rename(restamped, path)?)
    }

    fn run(&self, flags: &str, source: &Path, output: &Path) -> Result<()> {
        let outcome = Command::new(&self.program)
            .args(flags.split(' '))
            .args([source, Path::new("-o"), output])
            .output()
            .map_err(|error| format!("cannot run {self}: {error}"))?;
        if outcome.status.success() {
            return Ok(());
        }
        let (source, log) = (source.display(), String::from_utf8_lossy(&outcome.stderr));
        Err(format!("`{self} {flags} {source}` failed ({}):\n{log}", outcome.status).into())
    }

    /// All but the sources that decides what [`Self::compile`] writes.
    pub fn recipe(&self, target: &Target) -> String {
        let afterwards = if matches!(self.kind, Kind::Nvcc { .. }) { include_str!("ptx.rs") } else { "" };
        format!("{}{}{afterwards}", self.version, self.flags(target).unwrap_or_default())
    }

    fn flags(&self, target: &Target) -> Option<String> {
        match (&self.kind, target) {
            // A release may take the name of an architecture before it builds right code for it.
            (Kind::Clang { major } | Kind::RocmClang { major }, Target::Amd(name))
                if first_clang(name).is_some_and(|first| first > OLDEST_CLANG.max(*major)) =>
            {
                None
            }
            (Kind::Clang { .. } | Kind::RocmClang { .. }, Target::Amd(name)) => Some(format!(
                "{CLANG_FLAGS} {CLANG_AMD_FLAGS} --offload-arch={name} -mcode-object-version={}",
                code_object_version(name)
            )),
            (Kind::Clang { .. }, Target::Cuda) => Some(format!(
                "{CLANG_FLAGS} {CLANG_NVIDIA_FLAGS} --cuda-gpu-arch=sm_{OLDEST_SM} --cuda-feature=+ptx{}",
                ptx::VERSION.replace('.', "")
            )),
            (Kind::Nvcc { oldest_sm }, Target::Cuda) => {
                Some(format!("{NVCC_FLAGS} -arch=compute_{oldest_sm}"))
            }
            (Kind::RocmClang { .. }, Target::Cuda) | (Kind::Nvcc { .. }, Target::Amd(_)) => None,
        }
    }
}

impl fmt::Display for Compiler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.program.display().fmt(f)
    }
}

/// Where a vendor's compiler may be: in a toolkit that a variable names, on the `PATH`, or in the
/// toolkit's usual folder.
fn locations(
    name: &str,
    variables: [&str; 2],
    usual_root: &str,
    within_root: &str,
) -> impl Iterator<Item = PathBuf> {
    let named = variables.into_iter().filter_map(env::var_os);
    named
        .map(move |root| Path::new(&root).join(within_root))
        .chain([name.into(), Path::new(usual_root).join(within_root)])
}

fn major_version(clang: &Path) -> Option<u32> {
    ask(clang, "-dumpversion")?.split('.').next()?.parse().ok()
}

/// What `program` prints when given `flag`, if it runs.
fn ask(program: &Path, flag: &str) -> Option<String> {
    let outcome = Command::new(program).arg(flag).output().ok()?;
    outcome.status.success().then(|| String::from_utf8_lossy(&outcome.stdout).into_owned())
}
