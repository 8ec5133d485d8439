//! What a forked child has, and what it leaves alone.

use std::convert::Infallible;
use std::fs::File;
use std::io::{self, Read};
use std::mem::forget;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::sync::mpsc;
use std::time::Duration;
use std::{process, thread};

use convoke_proxy::{Epoch, Fd, LoadError, Lookup, PerProcess, Refused};

use crate::runtime::{Runtime, SLOW};
use crate::{STATUS, end_by_alarm_if_hung, in_child, listen, say, sleeper};

tests![
    a_child_refuses_the_driver_and_waits_for_no_thread_of_its_parent,
    a_child_starts_afresh_if_no_driver_was_loaded,
    a_child_makes_its_own_value_while_the_parent_is_making_one,
    a_child_does_not_keep_its_parents_socket_open,
    an_inherited_fd_never_touches_a_reused_number,
    no_fork_comes_between_opening_and_recording_a_descriptor,
];

fn a_child_refuses_the_driver_and_waits_for_no_thread_of_its_parent() {
    let ending = in_child(&[], || {
        let (runtime, epoch) = (Runtime::warm(), Epoch::now());
        forget(listen(|| say("parent drained")));
        let proxy = sleeper(|| say("parent's proxy"));
        runtime.free_on_a_proxy(SLOW);
        wait(fork(|| {
            assert_eq!((runtime.free(SLOW), epoch.check()), (Err(Refused::Forked), Err(Refused::Forked)));
            assert_eq!(Runtime::load(Lookup::Resident).err(), Some(LoadError::Refused(Refused::Forked)));
            assert_eq!(Epoch::now().check(), Ok(()));
            proxy.stop();
            proxy.join();
            sleeper(|| say("child's proxy"));
        }));
        assert_eq!((runtime.free(Duration::ZERO), epoch.check()), (Ok(()), Ok(())));
    });
    ending.said(&["child's proxy", "parent drained", "parent's proxy", "torn down"]).promptly();
}

fn a_child_starts_afresh_if_no_driver_was_loaded() {
    let ending = in_child(&[], || {
        assert!(Runtime::load(Lookup::Resident).is_err());
        sleeper(|| ());
        wait(fork(|| Runtime::init_on_a_proxy(SLOW)));
    });
    ending.said(&["torn down"]).promptly();
}

fn a_child_makes_its_own_value_while_the_parent_is_making_one() {
    static OWNER: PerProcess<u32> = PerProcess::new();
    let owner = || *OWNER.get_or_try_init(|| Ok::<_, Infallible>(process::id())).unwrap();
    let ending = in_child(&[], || {
        let ((begun, has_begun), (finish, may_finish)) = (mpsc::channel(), mpsc::channel());
        thread::spawn(move || OWNER.get_or_try_init(|| begun.send(()).map(|()| may_finish.recv().unwrap())));
        has_begun.recv().unwrap();
        wait(fork(|| assert_eq!(owner(), process::id())));
        finish.send(0).unwrap();
        assert_eq!(owner(), 0);
        wait(fork(|| assert_eq!(owner(), process::id())));
    });
    ending.said(&[]);
}

fn a_child_does_not_keep_its_parents_socket_open() {
    let ending = in_child(&[], || {
        let (ours, mut peer) = UnixStream::pair().unwrap();
        let ours = Fd::open(|| Ok(ours.into())).unwrap();
        // The child lives until the parent has seen the end of the stream.
        let (mut released, release) = io::pipe().unwrap();
        let child = fork(|| released.read_exact(&mut [0]).unwrap());
        drop(ours);
        assert_eq!(peer.read(&mut [0]).unwrap(), 0);
        io::Write::write_all(&mut &release, &[0]).unwrap();
        wait(child);
    });
    ending.said(&[]);
}

fn an_inherited_fd_never_touches_a_reused_number() {
    let ending = in_child(&[], || {
        let inherited = Fd::open(|| Ok(null().into())).unwrap();
        let number = inherited.as_raw_fd();
        wait(fork(|| {
            let reused = null();
            assert_eq!(reused.as_raw_fd(), number);
            assert_eq!(inherited.as_fd().try_clone_to_owned().unwrap_err().raw_os_error(), Some(libc::EBADF));
            drop(inherited);
            reused.metadata().unwrap();
        }));
    });
    ending.said(&[]);
}

fn no_fork_comes_between_opening_and_recording_a_descriptor() {
    let ending = in_child(&[], || {
        let (opened, number) = mpsc::channel();
        let open = move || {
            let file = null();
            drop(Fd::open(|| Ok(null().into()))?);
            opened.send(file.as_raw_fd()).unwrap();
            thread::sleep(SLOW);
            Ok(file.into())
        };
        thread::spawn(move || forget(Fd::open(open)));
        let number = number.recv().unwrap();
        wait(fork(|| assert_eq!(Fd::open(|| Ok(null().into())).unwrap().as_raw_fd(), number)));
    });
    ending.said(&[]);
}

fn null() -> File {
    File::open("/dev/null").unwrap()
}

/// Runs `child` in a forked process, which then exits in the ordinary way.
fn fork(child: impl FnOnce()) -> libc::pid_t {
    // SAFETY: glibc keeps its allocator and threads usable in a child, and ours is what is under test.
    let pid = unsafe { libc::fork() };
    if pid == 0 {
        end_by_alarm_if_hung();
        child();
        process::exit(STATUS);
    }
    assert!(pid > 0);
    pid
}

fn wait(child: libc::pid_t) {
    let mut status = 0;
    // SAFETY: `status` is writable.
    assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
    assert!(libc::WIFEXITED(status) && libc::WEXITSTATUS(status) == STATUS, "status {status:#x}");
}
