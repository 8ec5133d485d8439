//! Every way into convoke, and every way out of the process, on the real HIP runtime.
//!
//! The three clients of this folder take two arguments: the thread that starts the ranks, and the ending.
//! They print a line into C's buffer, and register an exit handler before the start and another after
//! their last call. `STRESS_RUNS` sets how often each form runs.

#[allow(dead_code, reason = "a test builds it as a program; here rustfmt and clippy see it")]
mod client;

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use tempfile::TempDir;

use crate::fake_driver::FakeDriver;
use crate::support::{Process, report, tools};

const STARTERS: [&str; 2] = ["main", "another"];
/// Each ending with its status. The thread that ends the process has made the last call, unless it is a
/// bystander. An error is a start that fails once HIP is running.
const EXITS: [(&str, i32); 4] =
    [("exit", 42), ("exit-on-another", 42), ("exit-on-a-bystander", 42), ("error", 1)];
const LAST_LINES: [&str; 3] = ["buffered", "late handler", "early handler"];

/// How HIP comes into the process.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Hip {
    Linked,
    Preloaded,
    /// By the thread that goes on to start the ranks.
    OpenedByTheProgram,
    Found,
}

#[test]
fn a_c_program_ends_with_its_own_status() {
    let Some(mut matrix) = Matrix::new() else { return };
    for hip in [Hip::Linked, Hip::Preloaded, Hip::Found] {
        let (program, flags) = (matrix.folder.path().join("client"), matrix.link_flags(hip));
        let flags: Vec<_> = flags.iter().map(String::as_str).collect();
        let Some(()) = tools::compile_c("tests/amd/exits/client.c", &program, &flags) else { return };
        // That thread never calls convoke. It cannot call a HIP that convoke has yet to find.
        let endings = [("return", 42), ("exit-on-a-caller-of-hip", 42)];
        matrix.run_client(hip, || Command::new(&program), &endings[..if hip == Hip::Found { 1 } else { 2 }]);
    }
    matrix.finish();
}

#[test]
fn a_rust_program_ends_with_its_own_status() {
    let Some(mut matrix) = Matrix::new() else { return };
    let (program, library) = (matrix.folder.path().join("client"), tools::library().with_extension("rlib"));
    for hip in [Hip::Linked, Hip::Preloaded, Hip::Found] {
        let Some(mut rustc) = tools::program("rustc") else { return };
        rustc.args(["--edition=2024", "-Cstrip=debuginfo"]).arg(source("client.rs")).arg("-o").arg(&program);
        rustc.arg(format!("--extern=convoke={}", library.display())).arg("-L").arg(library.parent().unwrap());
        Process::run(rustc.args(matrix.link_flags(hip).iter().map(|flag| format!("-Clink-arg={flag}"))))
            .success();
        // The last two leave the ranks in a thread-local.
        let endings = [
            ("return", 42),
            ("panic", 101),
            ("drop-with-the-main-thread", 42),
            ("drop-with-another-thread", 42),
        ];
        matrix.run_client(hip, || Command::new(&program), &endings);
    }
    matrix.finish();
}

#[test]
fn a_python_program_ends_with_its_own_status() {
    let (Some(mut matrix), Some(python)) = (Matrix::new(), tools::python()) else { return };
    let client = || {
        let mut command = Command::new(&python);
        command.arg(source("client.py")).env("CONVOKE_LIBRARY", tools::library());
        command
    };
    for hip in [Hip::OpenedByTheProgram, Hip::Preloaded, Hip::Found] {
        matrix.run_client(hip, client, &[("return", 0)]);
    }
    matrix.finish();
}

#[test]
fn the_programs_end_with_their_own_status() {
    let (Some(mut matrix), Some(python)) = (Matrix::new(), tools::python()) else { return };
    let packages = matrix.python_package();
    let all_gather = || Command::new(env!("CARGO_BIN_EXE_all_gather_perf"));
    let from_pip = || {
        let mut command = Command::new(&python);
        command.args(["-B", "-m", "convoke", "perf", "all_gather"]).env("PYTHONPATH", &packages);
        command
    };
    for hip in [Hip::Preloaded, Hip::Found] {
        for (flags, status, text) in [
            ("-g 2 -b 8 -e 256K -f 32 -w 1 -n 2 -c 0", 0, "# Avg bus bandwidth"),
            ("-t 2 -b 8 -e 8 -w 1 -n 2", 0, "# Out of bounds values : 0 OK"),
            ("-g 2 -b 8 -e 8G", 2, "-e is too large"),
        ] {
            for program in [&all_gather as &dyn Fn() -> Command, &from_pip] {
                matrix.run(hip, program().args(flags.split(' ')), status, &[text]);
            }
        }
    }
    matrix.finish();
}

fn source(name: &str) -> PathBuf {
    tools::project_dir().join("tests/amd/exits").join(name)
}

/// Runs all forms before it fails, so that a failure shows which of them are affected.
struct Matrix {
    driver: FakeDriver,
    folder: TempDir,
    runs: usize,
    failures: Vec<String>,
}

impl Matrix {
    fn new() -> Option<Self> {
        Some(Self {
            driver: FakeDriver::with_kernels()?,
            folder: tempfile::tempdir().unwrap(),
            runs: 0,
            failures: vec![],
        })
    }

    fn link_flags(&self, hip: Hip) -> Vec<String> {
        let library = self.driver.hip.display();
        let flags = || vec!["-Wl,--no-as-needed,--allow-shlib-undefined".into(), library.to_string()];
        (hip == Hip::Linked).then(flags).unwrap_or_default()
    }

    /// A folder with the package as pip installs it, around the library under test.
    fn python_package(&self) -> PathBuf {
        let (package, library) = (self.folder.path().join("convoke"), Path::new("convoke/libconvoke.so"));
        fs::create_dir_all(package.join(library).parent().unwrap()).unwrap();
        symlink(tools::library(), package.join(library)).unwrap();
        for entry in fs::read_dir(tools::project_dir().join("python/src/convoke")).unwrap().flatten() {
            if entry.path().is_file() {
                symlink(entry.path(), package.join(entry.file_name())).unwrap();
            }
        }
        self.folder.path().to_owned()
    }

    fn run_client(&mut self, hip: Hip, client: impl Fn() -> Command, own_endings: &[(&str, i32)]) {
        for starter in STARTERS {
            for &(ending, status) in EXITS.iter().chain(own_endings) {
                self.run(hip, client().args([starter, ending]), status, &LAST_LINES);
            }
        }
    }

    /// The process must end with `status`, having printed `texts` in that order.
    fn run(&mut self, hip: Hip, command: &mut Command, status: i32, texts: &[&str]) {
        self.driver.prepare(command);
        match hip {
            Hip::Preloaded => _ = self.driver.preload_hip(command),
            Hip::OpenedByTheProgram => _ = command.env("HIP_LIBRARY", &self.driver.hip),
            Hip::Linked | Hip::Found => {}
        }
        // glibc then overwrites freed memory, so that a use of it shows.
        command.env("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0:glibc.malloc.perturb=165");
        for _ in 0..env::var("STRESS_RUNS").map_or(1, |runs| runs.parse().unwrap()) {
            let ended = Process::run(command);
            let rest = texts.iter().try_fold(&*ended.output, |rest, text| Some(rest.split_once(text)?.1));
            if ended.status.code() != Some(status) || rest.is_none() {
                self.failures.push(format!("{hip:?} {:?}: {ended}", command.get_args().collect::<Vec<_>>()));
            }
            self.runs += 1;
        }
    }

    fn finish(self) {
        report(format_args!("{} of {} processes ended wrongly", self.failures.len(), self.runs));
        assert!(self.failures.is_empty(), "{}", self.failures.join("\n"));
    }
}
