//! Processes that end while convoke is busy. The scenarios are those of `exits.c`, on the C library.

use std::path::Path;
use std::process::Command;
use std::sync::OnceLock;
use std::time::Instant;
use std::{env, fs};

use rustix::process::Signal;

use crate::job::Site;
use crate::support::{Ended, Process, report, tools};

const OWN_STATUS: i32 = 7;
const NO_BARRIER: (&str, &str) = ("CONVOKE_TEST_NO_BARRIER", "1");

/// Those that need nothing from the test, and run on any device.
const SCENARIOS: [&str; 10] = [
    "live",
    "waiting",
    "from_thread",
    "in_init",
    "in_group",
    "closed",
    "older_handler",
    "newer_handler",
    "forked",
    "shut_down",
];

#[test]
fn a_process_ends_with_its_own_status_whatever_is_going_on() {
    for site in Site::BOTH {
        for scenario in SCENARIOS {
            let Some(mut command) = client(site, scenario) else { return };
            let output = expect_own_status(Process::run(&mut command), (site, scenario));
            assert!(!scenario.ends_with("handler") || output.contains("destroyed"), "{scenario}: {output}");
        }
    }
}

#[test]
fn a_free_that_began_just_before_exit_is_waited_for() {
    let Some(mut command) = client(Site::Gpu, "freeing") else { return };
    let exit_while_freeing = |command: &mut Command| {
        let mut child =
            Process::start(command.env("STAND_IN_SLOW", "hipFree").env("STAND_IN_SLOW_MS", "400"));
        child.wait_for_output("slow in hipFree");
        child.signal(Signal::USR1);
        child.wait()
    };
    let output = expect_own_status(exit_while_freeing(&mut command), "with the barrier");
    assert!(!output.contains("has not returned"), "{output}");
    let unguarded = exit_while_freeing(command.envs([NO_BARRIER]));
    assert!(unguarded.output.contains("teardown began"), "{unguarded}");
}

#[test]
fn waiting_kernels_are_released_at_exit_and_no_code_is_unloaded() {
    for scenario in ["waiting", "live_graph", "stale_graph", "ending_graph"] {
        let Some(mut command) = client(Site::Gpu, scenario) else { return };
        command.env("STAND_IN_REPORT", "1");
        let output = expect_own_status(Process::run(&mut command), scenario);
        assert!(output.contains("modules=2"), "{scenario}: {output}");
    }
    expect_no_use_of(&["RegisterFatBinary", "ModuleUnload"]);
}

#[test]
fn a_forked_childs_handlers_wait_for_no_thread_and_touch_no_device() {
    let Some(mut command) = client(Site::Gpu, "forked") else { return };
    let output = expect_own_status(Process::run(&mut command), "forked");
    assert_eq!(output.matches("destroyed").count(), 2, "{output}");
}

#[test]
fn memory_is_released_only_after_device_work_and_no_callback_can_outlive_it() {
    let Some(mut command) = client(Site::Gpu, "shut_down") else { return };
    let output = expect_own_status(Process::run(command.env("STAND_IN_REPORT", "1")), "shut_down");
    assert!(output.contains("allocations=0 pinned=0 imports=0 streams=0 events=0"), "{output}");
    expect_no_use_of(&["LaunchHostFunc", "StreamAddCallback"]);
}

#[test]
fn a_driver_call_that_never_returns_is_named_at_the_deadline_and_lets_the_process_exit() {
    for call in ["hipInit", "hipStreamCreateWithPriority", "hipHostRegister"] {
        let Some(mut command) = client(Site::Gpu, "failed_init") else { return };
        let mut child = Process::start(command.env("STAND_IN_HANG", call).env("CONVOKE_TIMEOUT", "2"));
        child.wait_for_output("init failed");
        let start = Instant::now();
        let output = expect_own_status(child.wait(), call);
        report(format_args!("{call} held up exit for {:.1?}", start.elapsed()));
        assert!(output.contains(&format!("stuck in {call}")), "{output}");
        assert!(output.contains(&format!("{call} has not returned")), "{output}");
    }
}

/// `CONVOKE_TEST_STRESS` gives the number of processes.
#[test]
fn processes_that_exit_at_random_moments_neither_crash_nor_hang() {
    let runs = env::var("CONVOKE_TEST_STRESS").map_or(60, |runs| runs.parse().unwrap());
    for seed in 0..runs {
        let site = [Site::Gpu, Site::Gpu, Site::GpuPinned, Site::Host][seed % 4];
        let Some(mut command) = client(site, "stress") else { return };
        expect_own_status(Process::run(command.arg(seed.to_string())), (site, seed));
    }
}

#[test]
fn the_stress_fails_without_the_barrier() {
    for seed in 0..1000 {
        let Some(mut command) = client(Site::Gpu, "stress") else { return };
        let mut child = Process::start(command.arg(seed.to_string()).envs([NO_BARRIER]));
        // The stand-in speaks up before it aborts or hangs.
        crate::support::wait_until("it ends", || {
            child.status().is_some() || child.output().contains("stand-in:")
        });
        if child.output().contains("teardown") {
            return report(format_args!("seed {seed}: {}", child.output().trim()));
        }
    }
    panic!("no process failed");
}

#[test]
fn valgrind_finds_no_fault_when_a_handler_destroys_waiting_ranks() {
    Site::BOTH.into_iter().for_each(|site| expect_valgrind_to_pass(site, "older_handler"));
}

#[test]
#[ignore = "slow: scripts/sanitize runs it"]
fn valgrind_finds_no_fault_in_any_exit() {
    for site in Site::BOTH {
        SCENARIOS.into_iter().for_each(|scenario| expect_valgrind_to_pass(site, scenario));
    }
    for scenario in ["live_graph", "stale_graph", "ending_graph"] {
        expect_valgrind_to_pass(Site::Gpu, scenario);
    }
}

fn expect_valgrind_to_pass(site: Site, scenario: &str) {
    let (Some(mut valgrind), Some(program)) = (tools::program("valgrind"), program()) else { return };
    // The stand-in switches between stacks that lie close together.
    valgrind.args(["--quiet", "--error-exitcode=99", "--fair-sched=yes", "--max-stackframe=32768"]);
    valgrind.arg(program).arg(tools::library()).arg(scenario);
    let Some(()) = site.prepare(&mut valgrind) else { return };
    let output = expect_own_status(Process::run(valgrind.env("NCCL_MAX_CTAS", "1")), (site, scenario));
    assert!(!output.contains("=="), "{site:?}, {scenario}: {output}");
}

/// `None` if the test was skipped.
fn client(site: Site, scenario: &str) -> Option<Command> {
    let mut command = Command::new(program()?);
    site.prepare(command.arg(tools::library()).arg(scenario))?;
    Some(command)
}

fn program() -> Option<&'static Path> {
    static BUILT: OnceLock<()> = OnceLock::new();
    let program = Path::new(concat!(env!("CARGO_TARGET_TMPDIR"), "/exits"));
    let mut compiler = tools::program("cc")?;
    BUILT.get_or_init(|| {
        compiler.current_dir(tools::project_dir()).args(["-g", "-Wall", "-Werror", "-pthread", "-Iinclude"]);
        Process::run(compiler.arg("tests/lifecycle/exits.c").arg("-ldl").arg("-o").arg(program)).success();
    });
    Some(program)
}

#[track_caller]
fn expect_own_status(ended: Ended, case: impl std::fmt::Debug) -> String {
    assert!(
        ended.status.code() == Some(OWN_STATUS) && !ended.output.contains("panicked"),
        "{case:?}: {ended}"
    );
    ended.output
}

/// The library finds driver functions by name, so it cannot call one whose name it lacks.
fn expect_no_use_of(functions: &[&str]) {
    let bytes = fs::read(tools::library()).unwrap();
    let contains = |name: &str| {
        // SAFETY: both ranges are slices.
        !unsafe { libc::memmem(bytes.as_ptr().cast(), bytes.len(), name.as_ptr().cast(), name.len()) }
            .is_null()
    };
    assert!(contains("ModuleLoadData"));
    functions.iter().for_each(|name| assert!(!contains(name), "the library knows of {name}"));
}
