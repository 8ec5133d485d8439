//! The barrier.

use std::ffi::c_void;
use std::mem::forget;
use std::os::unix::process::ExitStatusExt;
use std::sync::{OnceLock, mpsc};
use std::time::Duration;
use std::{env, fs, process, ptr, thread};

use convoke_proxy::{Epoch, Lookup, Refused, is_live_caller, on_exiting_thread, shutdown, spawn, warm_up};

use crate::runtime::{Runtime, SLOW, STUCK};
use crate::{Ending, STATUS, in_child, listen, say, sleeper};

tests![
    exit_closes_the_gate_then_drains_then_joins_the_proxies,
    a_free_that_began_before_exit_ends_before_the_teardown,
    a_call_that_waits_for_a_kernel_is_released_by_a_listener,
    a_call_that_never_returns_is_named_and_keeps_the_status_and_the_output,
    a_proxy_that_ignores_the_stop_does_not_cost_the_other_handlers,
    exit_waits_for_a_first_init,
    a_first_init_that_never_returns_holds_up_exit_for_under_two_seconds,
    a_first_init_cannot_begin_under_the_programs_exit_handlers,
    an_exit_from_another_thread_waits_for_a_first_init,
    the_exiting_threads_listener_runs_once_ahead_of_the_programs_handlers,
    a_thread_that_never_used_the_gate_runs_the_listener_ahead_of_the_barrier,
    a_reset_gives_a_library_the_thread_locals_of_a_new_thread,
    a_caller_is_live_from_its_first_call_until_its_thread_locals_end,
    exit_may_come_from_a_proxy,
    exit_may_come_from_inside_a_call,
    panics_in_proxies_calls_and_listeners_do_not_hold_up_exit,
    the_programs_exit_handlers_may_run_before_or_after_the_barrier,
    the_process_goes_on_when_its_main_thread_ends,
    exit_at_any_moment_is_clean,
    exit_at_any_moment_crashes_without_the_barrier,
];

fn exit_closes_the_gate_then_drains_then_joins_the_proxies() {
    let ending = in_child(&[], || {
        let (runtime, epoch) = (Runtime::warm(), Epoch::now());
        drop(listen(|| say("a listener that is gone")));
        forget(listen(move || say(&format!("{:?} {:?}", runtime.free(SLOW), epoch.check()))));
        sleeper(|| {
            thread::sleep(SLOW);
            say(&spawn("late", || (), |_| ()).err().unwrap().to_string());
            drop(listen(|| say("a late listener")));
        });
    });
    ending
        .said(&["Err(Exiting) Err(Exiting)", "the process is exiting", "a late listener", "torn down"])
        .promptly();
}

fn a_free_that_began_before_exit_ends_before_the_teardown() {
    let ending = in_child(&[], || {
        // On a thread of the program's, so that joining the proxies cannot be what saves it.
        let (runtime, (entered, has_entered)) = (Runtime::warm(), mpsc::channel());
        thread::spawn(move || {
            runtime.0.call("free", |table| {
                entered.send(()).unwrap();
                (table.call)(SLOW.as_micros() as u32);
                say("freed");
            })
        });
        has_entered.recv().unwrap();
    });
    ending.said(&["freed", "torn down"]).promptly();
}

fn a_call_that_waits_for_a_kernel_is_released_by_a_listener() {
    let ending = in_child(&[], || {
        let (runtime, (kernel, abort)) = (Runtime::warm(), mpsc::channel());
        let (entered, has_entered) = mpsc::channel();
        forget(listen(move || kernel.send(()).unwrap()));
        thread::spawn(move || runtime.0.call("synchronize", |_| (entered.send(()), abort.recv())));
        has_entered.recv().unwrap();
    });
    ending.said(&["torn down"]).promptly();
}

fn a_call_that_never_returns_is_named_and_keeps_the_status_and_the_output() {
    let ending = in_child(&[], || {
        say("buffered");
        Runtime::warm().free_on_a_proxy(STUCK);
    });
    ending.said(&["buffered"]).within(Duration::from_secs(2));
    assert!(ending.stderr.contains("free has not returned"));
}

fn a_proxy_that_ignores_the_stop_does_not_cost_the_other_handlers() {
    let ending = in_child(&[], || {
        Runtime::warm();
        sleeper(|| thread::sleep(STUCK));
    });
    ending.said(&["torn down"]).within(Duration::from_secs(2));
}

fn exit_waits_for_a_first_init() {
    in_child(&[], || Runtime::init_on_a_proxy(SLOW)).said(&["torn down"]).promptly();
}

fn a_first_init_that_never_returns_holds_up_exit_for_under_two_seconds() {
    let ending = in_child(&[], || Runtime::init_on_a_proxy(STUCK));
    ending.said(&[]).within(Duration::from_secs(2));
    assert!(ending.stderr.contains("init has not returned"));
}

fn a_first_init_cannot_begin_under_the_programs_exit_handlers() {
    static GO: OnceLock<()> = OnceLock::new();
    extern "C" fn handler() {
        GO.set(()).unwrap();
        thread::sleep(SLOW);
    }
    let ending = in_child(&[], || {
        let runtime = Runtime::load(Lookup::Anywhere).unwrap();
        let setup = spawn(
            "setup",
            || (),
            move |_| {
                GO.wait();
                let init =
                    || runtime.0.call("init", |table| (table.init)()).and_then(|()| runtime.free(2 * SLOW));
                say(&format!("{:?}", warm_up(init)));
            },
        );
        setup.unwrap();
        at_exit(handler);
    });
    ending.said(&["Err(Exiting)"]).promptly();
}

fn an_exit_from_another_thread_waits_for_a_first_init() {
    let ending = in_child(&[], || {
        on_another_thread(|| {
            Runtime::init_on_a_proxy(SLOW);
            process::exit(STATUS);
        });
    });
    ending.said(&["torn down"]).promptly();
}

fn the_exiting_threads_listener_runs_once_ahead_of_the_programs_handlers() {
    extern "C" fn handler() {
        say("handler");
    }
    let ending = in_child(&[], || {
        let runtime = Runtime::warm();
        on_exiting_thread(move || say(&format!("{:?}", runtime.free(Duration::ZERO))));
        on_another_thread(move || runtime.free(Duration::ZERO).unwrap());
        say("a thread has ended");
        at_exit(handler);
        on_another_thread(move || {
            runtime.free(Duration::ZERO).unwrap();
            process::exit(STATUS);
        });
    });
    ending.said(&["a thread has ended", "Ok(())", "handler", "torn down"]).promptly();
}

fn a_thread_that_never_used_the_gate_runs_the_listener_ahead_of_the_barrier() {
    let ending = in_child(&[], || {
        let runtime = Runtime::warm();
        on_exiting_thread(move || say(&format!("{:?}", runtime.free(Duration::ZERO))));
        on_another_thread(|| process::exit(STATUS));
    });
    ending.said(&["Ok(())", "torn down"]).promptly();
}

fn a_reset_gives_a_library_the_thread_locals_of_a_new_thread() {
    let ending = in_child(&[], || {
        let Runtime(runtime) = Runtime::warm();
        let count = move || say(&runtime.call("count", |table| (table.count)()).unwrap().to_string());
        count();
        count();
        on_exiting_thread(move || {
            // SAFETY: this is an exit handler.
            unsafe { runtime.reset_thread_locals() };
            count();
        });
    });
    ending.said(&["71", "82", "71", "torn down"]).promptly();
}

fn a_caller_is_live_from_its_first_call_until_its_thread_locals_end() {
    struct Older;
    impl Drop for Older {
        fn drop(&mut self) {
            say(&format!("at the end: {}", is_live_caller()));
        }
    }
    thread_local!(static OLDER: Older = const { Older });
    let ending = in_child(&[], || {
        let runtime = Runtime::warm();
        on_another_thread(move || {
            OLDER.with(|_| say(&format!("before: {}", is_live_caller())));
            runtime.free(Duration::ZERO).unwrap();
            say(&format!("after: {}", is_live_caller()));
        });
    });
    ending.said(&["before: false", "after: true", "at the end: false", "torn down"]).promptly();
}

fn exit_may_come_from_a_proxy() {
    let ending = in_child(&[], || {
        Runtime::warm().free_on_a_proxy(SLOW);
        spawn("exiting", || (), |_| process::exit(STATUS)).unwrap().join();
    });
    ending.said(&["torn down"]).promptly();
}

fn exit_may_come_from_inside_a_call() {
    let ending = in_child(&[], || {
        let runtime = Runtime::warm();
        runtime.free_on_a_proxy(SLOW);
        warm_up(|| runtime.0.call("fatal", |_| process::exit(STATUS))).unwrap();
    });
    ending.said(&["torn down"]).promptly();
}

fn panics_in_proxies_calls_and_listeners_do_not_hold_up_exit() {
    let ending = in_child(&[("RUST_BACKTRACE", "0")], || {
        let runtime = Runtime::warm();
        spawn("in a call", || (), move |_| runtime.0.call("free", |_| panic!()).unwrap()).unwrap().join();
        sleeper(|| panic!());
        forget([listen(|| panic!()), listen(|| say("drained"))]);
    });
    ending.said(&["drained", "torn down"]).promptly();
}

fn the_programs_exit_handlers_may_run_before_or_after_the_barrier() {
    static RUNTIME: OnceLock<Runtime> = OnceLock::new();
    extern "C" fn handler() {
        let freed = RUNTIME.wait().free(Duration::ZERO);
        let spawned = spawn("destroy", || (), |_| ()).map(convoke_proxy::Proxy::join);
        say(&format!("{freed:?} {} {:?}", spawned.is_ok(), shutdown()));
    }
    let ending = in_child(&[], || {
        at_exit(handler);
        RUNTIME.get_or_init(Runtime::warm);
        at_exit(handler);
    });
    ending.said(&["Ok(()) true Ok(())", "torn down", "Err(Exiting) false Ok(())"]).promptly();
}

fn the_process_goes_on_when_its_main_thread_ends() {
    unsafe extern "C-unwind" {
        fn pthread_exit(value: *mut c_void) -> !;
    }
    let ending = in_child(&[], || {
        thread::spawn(|| {
            while !fs::read_to_string("/proc/self/stat").unwrap().contains(") Z ") {
                thread::yield_now();
            }
            let runtime = Runtime::warm();
            assert_eq!(runtime.free(Duration::ZERO), Ok::<_, Refused>(()));
            runtime.free_on_a_proxy(SLOW);
            process::exit(STATUS);
        });
        // SAFETY: no frame between here and `main` catches the unwinding.
        unsafe { pthread_exit(ptr::null_mut()) }
    });
    ending.said(&["torn down"]);
}

fn exit_at_any_moment_is_clean() {
    let runs = env::var("STRESS_RUNS").map_or(100, |runs| runs.parse().unwrap());
    for seed in 0..runs {
        let ending = stress(seed, "0");
        assert!(ending.status.code() == Some(STATUS) && ending.stderr.is_empty(), "seed {seed}: {ending:#?}");
    }
}

fn exit_at_any_moment_crashes_without_the_barrier() {
    assert!((0..100).any(|seed| stress(seed, "1").status.signal() == Some(libc::SIGABRT)));
}

/// Exits at a moment that `seed` picks, while a runtime is loaded, initialised and then kept busy.
fn stress(seed: u32, no_barrier: &str) -> Ending {
    let delay = (seed.wrapping_mul(2_654_435_761) % 3000).to_string();
    in_child(&[("DELAY", &delay), ("CONVOKE_TEST_NO_BARRIER", no_barrier)], || {
        // SAFETY: no preconditions. An abort is to leave no core file.
        unsafe { libc::prctl(libc::PR_SET_DUMPABLE, 0) };
        let setup = || {
            let runtime = Runtime::load(Lookup::Anywhere).ok()?;
            let init = || runtime.0.call("init", |table| ((table.init)(), (table.call)(500)));
            warm_up(init).ok()?;
            let keep_freeing = move || while runtime.free(Duration::from_micros(50)).is_ok() {};
            thread::spawn(keep_freeing);
            spawn("driver", || (), move |_| keep_freeing()).ok()
        };
        spawn("setup", || (), move |_| drop(setup())).unwrap();
        thread::sleep(Duration::from_micros(env::var("DELAY").unwrap().parse().unwrap()));
    })
}

fn on_another_thread(body: impl FnOnce() + Send + 'static) {
    thread::spawn(body).join().unwrap();
}

fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the handler is part of this program.
    unsafe { libc::atexit(handler) };
}
