//! Loading, proxies and shutdown, in a process that goes on.

use std::convert::Infallible;
use std::fs::{self, File};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{env, mem, ptr};

use convoke_proxy::{
    Epoch, Fd, Gated, LoadError, Lookup, PerProcess, Proxy, Refused, fault, shutdown, spawn,
};

use crate::runtime::{self, Runtime, STUCK};
use crate::{in_child, listen, say, sleeper};

tests![
    loading_names_what_is_missing,
    proxies_block_signals_but_not_faults,
    a_proxy_that_has_ended_holds_nothing,
    a_proxy_may_join_itself,
    a_failed_init_is_tried_again,
    shutdown_releases_everything_and_allows_a_later_init,
    shutdown_names_the_call_that_a_proxy_is_stuck_in,
    a_sweep_fails_each_operation_in_turn,
];

fn loading_names_what_is_missing() {
    let ending = in_child(&[], || {
        let path = env::var(runtime::VARIABLE).unwrap();
        assert!(Runtime::load(Lookup::Resident).err().unwrap().to_string().contains(&path));
        // SAFETY: the library has no constructors, and the function is never called.
        let lacking = unsafe { Gated::load(path, Lookup::Anywhere, |symbols| symbols.get::<fn()>("absent")) };
        assert_eq!(lacking.err(), Some(LoadError::Symbol("absent".into())));
        // It was not unloaded.
        Runtime::load(Lookup::Resident).unwrap();
    });
    ending.said(&[]);
}

fn proxies_block_signals_but_not_faults() {
    fn say_blocked() {
        // SAFETY: zeros are a valid set, and the mask is only read.
        let blocked = unsafe {
            let mut mask = mem::zeroed();
            libc::pthread_sigmask(libc::SIG_BLOCK, ptr::null(), &mut mask);
            [libc::SIGINT, libc::SIGPIPE, libc::SIGSEGV].map(|signal| libc::sigismember(&mask, signal))
        };
        say(&format!("{blocked:?}"));
    }
    let ending = in_child(&[], || {
        spawn("masked", || (), |_| say_blocked()).unwrap().join();
        say_blocked();
    });
    ending.said(&["[1, 1, 0]", "[0, 0, 0]"]);
}

fn a_proxy_that_has_ended_holds_nothing() {
    let ending = in_child(&[], || {
        let (held_by_wake, released) = mpsc::channel::<()>();
        let _kept = spawn("brief", move || held_by_wake.send(()).unwrap(), |_| ()).unwrap();
        released.recv().unwrap_err();
    });
    ending.said(&[]);
}

fn a_proxy_may_join_itself() {
    let ending = in_child(&[], || {
        let (hand_over, own_handle) = mpsc::channel::<Proxy>();
        let proxy = spawn(
            "own",
            || (),
            move |_| {
                own_handle.recv().unwrap().join();
                say("went on");
            },
        );
        hand_over.send(proxy.unwrap()).unwrap();
    });
    ending.said(&["went on"]).promptly();
}

fn a_failed_init_is_tried_again() {
    static VALUE: PerProcess<u8> = PerProcess::new();
    let ending = in_child(&[], || {
        let results =
            [Err(()), Ok(1), Ok(2)].map(|result| VALUE.get_or_try_init(|| result).map(|value| *value));
        assert_eq!(results, [Err(()), Ok(1), Ok(1)]);
    });
    ending.said(&[]);
}

fn shutdown_releases_everything_and_allows_a_later_init() {
    /// Like device memory, it leaves its release to a proxy.
    struct Memory(Runtime);
    impl Drop for Memory {
        fn drop(&mut self) {
            let runtime = self.0;
            sleeper(move || say(&format!("freed: {:?}", runtime.free(Duration::ZERO))));
        }
    }
    static MEMORY: PerProcess<Memory> = PerProcess::new();

    let ending = in_child(&[], || {
        let runtime = Runtime::warm();
        let memory = || MEMORY.get_or_try_init(|| Ok::<_, Infallible>(Memory(runtime))).unwrap();
        let _listener = listen(|| say("drained"));
        let (epoch, first) = (Epoch::now(), memory());
        // The last reference goes only when this proxy has been stopped.
        let held = first.clone();
        sleeper(move || drop(held));
        let first = Arc::downgrade(&{ first });
        assert_eq!(shutdown(), Ok(()));
        assert_eq!((epoch.check(), Epoch::now().check()), (Err(Refused::ShutDown), Ok(())));
        assert_eq!(first.strong_count(), 0);
        say("again");
        memory();
        assert_eq!(shutdown(), Ok(()));
        // A joined thread leaves this list a moment later.
        while fs::read_dir("/proc/self/task").unwrap().count() > 1 {}
    });
    ending.said(&["drained", "freed: Ok(())", "again", "freed: Ok(())", "torn down"]).promptly();
}

fn shutdown_names_the_call_that_a_proxy_is_stuck_in() {
    let ending = in_child(&[], || {
        assert_eq!(sleeper(|| ()).call_in_flight(), None);
        assert_eq!(Runtime::warm().free_on_a_proxy(STUCK).call_in_flight(), Some("free"));
        say(&shutdown().unwrap_err().to_string());
    });
    ending.said(&["the proxy driver is stuck in free"]);
}

fn a_sweep_fails_each_operation_in_turn() {
    let expected = [
        ("[Some(24), None, None]", "convoke: injected fault 1 at open\n"),
        ("[None, Some(11), None]", "convoke: injected fault 2 at spawn\n"),
        ("[None, None, Some(12)]", "convoke: injected fault 3 at map\n"),
        ("[None, None, None]", ""),
    ];
    for (turn, (errors, report)) in (1..).zip(expected) {
        let ending = in_child(&[("CONVOKE_TEST_FAIL_AT", &format!("{turn}"))], || {
            let errors = [
                Fd::open(|| Ok(File::open("/dev/null")?.into())).err(),
                spawn("swept", || (), |_| ()).err(),
                fault::point("map").err(),
            ];
            say(&format!("{:?}", errors.map(|error| error?.raw_os_error())));
        });
        assert_eq!(ending.said(&[errors]).stderr, report);
    }
}
