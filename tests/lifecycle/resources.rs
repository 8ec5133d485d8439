//! What ranks take from the system: all is given back, and running out is an error that says of what.

use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, thread};

use convoke::{Communicator, Device, ErrorKind};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::holdings::{Holdings, live};
use crate::job::{Job, Player, Site};
use crate::rank::{LARGE, MEDIUM, Rank, TINY, Work, expect_error};
use crate::support::{self, role};

#[test]
fn shutdown_releases_everything_and_a_later_init_works() {
    for site in [Site::Host, Site::HostTcp, Site::Gpu, Site::GpuTcp] {
        Job::new(site, 2).run(|me| {
            let before = Holdings::now();
            let mut rank = me.join();
            rank.work(Work::Pass(LARGE)).unwrap();
            me.meet("done");
            convoke::shutdown().unwrap();
            expect_error(rank.communicator.status(), &["shut down"]);
            drop(rank);
            convoke::shutdown().unwrap();
            assert_eq!(Holdings::now(), before);

            let [mut again] = me.threads();
            again.sum(TINY).unwrap();
        });
    }
}

#[test]
fn destroyed_communicators_leave_nothing_and_share_one_stream_per_gpu() {
    for site in Site::BOTH {
        Job::new(site, 2).run(|me| {
            let parent = me.join();
            let (before, streams) = (Holdings::now(), live(c"streams"));
            for _ in 0..5 {
                let child = parent.communicator.split(Some(0), 0).unwrap().unwrap();
                assert_eq!(live(c"streams"), streams);
                drop(child);
            }
            before.expect_again();
            me.meet("done");
        });
    }
}

#[test]
fn a_failure_of_any_system_call_of_init_is_reported_and_leaks_nothing() {
    for site in [Site::Host, Site::HostTcp, Site::GpuTcp] {
        sweep(site, "CONVOKE_TEST_FAIL_AT", "convoke: injected fault", "(ulimit -");
    }
}

#[test]
fn a_failure_of_any_driver_call_of_init_is_reported_and_leaks_nothing() {
    for site in [Site::Gpu, Site::GpuPinned] {
        sweep(site, "STAND_IN_FAIL", "stand-in: failing", "emory");
    }
}

/// Sets `variable` to 1, 2, ... for rank 1, until its init no longer prints `sign`.
fn sweep(site: Site, variable: &'static str, sign: &str, cause: &str) {
    const MOST: usize = 100;
    let attempt = |me: &Player| {
        let before = Holdings::now();
        let outcome = me.seat.join(me.device);
        if me.rank == 1 {
            me.post("struck", fs::read_to_string("/proc/self/fd/2").unwrap().contains(sign));
        }
        if me.fetch("struck") == "false" {
            println!("init is complete");
            std::process::exit(0);
        }
        match outcome {
            // There was another way, such as host memory for a link between GPUs.
            Ok(communicator) => Rank::new(communicator).sum(MEDIUM).unwrap(),
            Err(_) if me.rank == 0 => {
                assert_eq!(expect_error(outcome, &["rank 1", cause]).kind(), ErrorKind::Remote)
            }
            Err(_) => drop(expect_error(outcome, &[cause])),
        }
        me.meet("judged");
        convoke::shutdown().unwrap();
        assert_eq!(Holdings::now(), before);
    };
    // Every turn is taken, run or not, so that a child finds its own.
    let mut complete = None;
    for turn in 1..=MOST {
        let job = Job::new(site, 2).env_of(1, variable, turn).env("NCCL_MAX_CTAS", 1);
        if complete.is_some() {
            job.skip();
        } else if job.run(attempt).is_some_and(|output| output.contains("init is complete")) {
            complete = Some(turn - 1);
        }
    }
    if role().is_none() {
        assert!(complete.is_some_and(|calls| calls > 5), "the sweep ended after {complete:?} calls");
        support::report(format_args!("{site:?}: {} calls", complete.unwrap()));
    }
}

#[test]
fn running_out_of_descriptors_at_any_step_names_the_limit() {
    let mut outputs = String::new();
    for spare in 0..14 {
        let output = Job::new(Site::Host, 2).run(|me| {
            if me.rank == 0 {
                match me.seat.join(me.device) {
                    Ok(_) => println!("joined"),
                    outcome => println!("told: {}", expect_error(outcome, &["rank 1", "open files"])),
                }
                return me.post("done", "");
            }
            // The listing has a descriptor of its own.
            let limit = fs::read_dir("/proc/self/fd").unwrap().count() as u64 - 1 + spare;
            let outcome = with_limit(Resource::Nofile, limit, || me.seat.join(me.device));
            if outcome.is_err() {
                expect_error(outcome, &["open files", &format!("is {limit}")]);
                // A rank without a single connection cannot have told its peer, which is then still waiting.
                let seat = me.seat;
                thread::spawn(move || seat.join(Device::Host));
            } else {
                println!("enough");
            }
            me.fetch("done");
        });
        outputs.extend(output);
    }
    assert!(role().is_some() || outputs.contains("told") && outputs.contains("enough"), "{outputs}");
}

#[test]
fn running_out_of_memory_names_the_limit_to_all_ranks() {
    Job::new(Site::Host, 2).run(|me| {
        // This leaves a thread's stack and heap for the next start-up, so that its slots are what fails.
        drop(me.threads::<2>());
        let pages: u64 =
            fs::read_to_string("/proc/self/statm").unwrap().split(' ').next().unwrap().parse().unwrap();
        let limit =
            if me.rank == 1 { pages * rustix::param::page_size() as u64 + (1 << 20) } else { u64::MAX >> 1 };
        expect_error(with_limit(Resource::As, limit, || me.seat.join(me.device)), &["memory (ulimit -v)"]);
    });
}

#[test]
fn running_out_of_threads_names_the_limit() {
    const NOBODY: libc::uid_t = 65534;
    Job::new(Site::Host, 1).run(|me| {
        // SAFETY: neither call has preconditions. The limit does not bind root.
        if unsafe { libc::getuid() == 0 && libc::setuid(NOBODY) != 0 } {
            return support::skip("root cannot become another user here");
        }
        let outcome = with_limit(Resource::Nproc, 1, || Communicator::threads(&[Device::Host; 2]));
        expect_error(outcome, &["threads (ulimit -u) is 1"]);
        let [mut rank] = me.threads();
        rank.sum(TINY).unwrap();
    });
}

#[test]
fn ranks_work_without_dev_shm() {
    const HIDE: &[&str] =
        &["unshare", "-Urm", "sh", "-c", r#"mount -t tmpfs -o ro,size=4k none /dev/shm && exec "$@""#, "sh"];
    if role().is_none()
        && !Command::new(HIDE[0]).args(&HIDE[1..]).arg("true").status().is_ok_and(|it| it.success())
    {
        return support::skip("it needs user and mount namespaces");
    }
    for site in [Site::Host, Site::GpuPinned] {
        Job::new(site, 2).through(HIDE).run(|me| {
            fs::write("/dev/shm/probe", "").unwrap_err();
            let mut rank = me.join();
            assert_eq!(rank.communicator.transports(), [convoke::Transport::SharedMemory]);
            Work::ON_EACH_WIRE.into_iter().for_each(|work| rank.work(work).unwrap());
        });
    }
}

#[test]
fn a_killed_rank_leaves_nothing_behind() {
    for site in [Site::Host, Site::GpuPinned] {
        Job::new(site, 2).killing(1).run(|me| {
            let inherited = open_files();
            let rank = me.join();
            if me.rank == 1 {
                let sockets = fs::read_to_string("/proc/net/unix").unwrap();
                for file in open_files().iter().filter(|file| !inherited.contains(file)) {
                    assert!(!file.starts_with('/') || file.starts_with("/memfd:"), "{file} has a name");
                    let inode = file
                        .strip_prefix("socket:[")
                        .map(|inode| format!(" {} /", inode.trim_end_matches(']')));
                    assert!(inode.is_none_or(|inode| !sockets.contains(&inode)), "{file} is bound to a path");
                }
                let maps = fs::read_to_string("/proc/self/maps").unwrap();
                let shared = || maps.lines().filter(|line| line.contains(" rw-s "));
                assert!(shared().count() > 0 && shared().all(|line| line.ends_with("(deleted)")), "{maps}");
                me.die();
            }
            support::wait_until("the death is known", || rank.communicator.status().is_err());
        });
    }
}

#[test]
fn an_idle_communicator_uses_next_to_no_cpu() {
    for site in [Site::Host, Site::Gpu, Site::GpuTcp] {
        Job::new(site, 2).run(|me| {
            let _rank = me.join();
            // The progress proxy takes a moment to slow down.
            thread::sleep(Duration::from_millis(300));
            let (start, used) = (Instant::now(), cpu_time());
            thread::sleep(Duration::from_secs(1));
            let percent = 100.0 * (cpu_time() - used).as_secs_f64() / start.elapsed().as_secs_f64();
            me.figure(format_args!("{percent:.2}% of a core"));
            // The promise is 1%, for a release build.
            assert!(percent < 5.0, "{percent}% of a core");
            me.meet("done");
        });
    }
}

fn with_limit<T>(resource: Resource, limit: u64, body: impl FnOnce() -> T) -> T {
    let before = getrlimit(resource);
    setrlimit(resource, Rlimit { current: Some(limit.min(before.maximum.unwrap_or(limit))), ..before })
        .unwrap();
    let outcome = body();
    setrlimit(resource, before).unwrap();
    outcome
}

fn open_files() -> Vec<String> {
    let targets =
        fs::read_dir("/proc/self/fd").unwrap().filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
    targets.map(|target| target.display().to_string()).collect()
}

fn cpu_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes only `time`.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
