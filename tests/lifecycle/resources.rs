//! What ranks take from the system: little while they are idle, and all of it is given back.

use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, thread};

use crate::holdings::{Holdings, live};
use crate::job::{Job, Site};
use crate::rank::{LARGE, TINY, Work, expect_error};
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
            let (before, streams) = (Holdings::after_start_up(), live(c"streams"));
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
