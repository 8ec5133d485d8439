//! Ranks on machines as people set them up: in containers, with few privileges, and with few open ports.

use std::fs;
use std::os::fd::BorrowedFd;
use std::process::Command;

use rustix::net::{AddressFamily, sockopt};

use crate::job::{Job, Site};
use crate::rank::{LARGE, Work};
use crate::support::{self, role, wait_until};

#[test]
fn a_call_goes_on_through_slots_once_a_process_may_not_read_its_peers() {
    Job::new(Site::Host, 3).run(|me| {
        let mut rank = me.join();
        rank.work(Work::Gather(LARGE)).unwrap();
        if me.rank == 1 {
            forbid_reading_processes();
        }
        for work in [Work::Gather(LARGE), Work::Sum(LARGE), Work::Gather(LARGE)] {
            rank.work(work).unwrap();
        }
        me.meet("done");
    });
}

/// A hardware queue belongs to a process, so each of these has its own, though all have the same process id.
#[test]
fn five_containers_share_a_gpu() {
    const CONTAINER: &[&str] = &["unshare", "-Urpf", "--kill-child", "--mount-proc"];
    let works =
        || Command::new(CONTAINER[0]).args(&CONTAINER[1..]).arg("true").status().is_ok_and(|it| it.success());
    if role().is_none() && !works() {
        return support::skip("it needs user and process namespaces");
    }
    let job = (0..5).fold(Job::new(Site::GpuPinned, 5), |job, rank| job.env_of(rank, "STAND_IN_DEVICES", 1));
    job.through(CONTAINER).run(|me| {
        assert_eq!(std::process::id(), 1);
        let communicator = me.seat.join(convoke::Device::Hip(0)).unwrap();
        crate::rank::Rank::new(communicator).work(Work::Sum(LARGE)).unwrap();
        me.meet("done");
    });
}

#[test]
fn a_tcp_port_is_open_only_while_a_communicator_has_other_hosts() {
    Job::new(Site::Host, 2).run(|me| {
        let mut rank = me.join();
        wait_until("the port is closed", || open_ports() == 0);
        let child = rank.communicator.split(Some(0), 0).unwrap();
        rank.work(Work::Pass(LARGE)).unwrap();
        assert!(child.is_some() && open_ports() == 0);
        me.meet("done");
    });
    Job::new(Site::HostTcp, 2).run(|me| {
        let rank = me.join();
        let _alone = rank.communicator.split(Some(me.rank as u32), 0).unwrap();
        assert!(open_ports() > 0);
        me.meet("done");
        drop(rank);
        wait_until("the port is closed", || open_ports() == 0);
    });
}

fn open_ports() -> usize {
    let is_port = |number: &i32| {
        // SAFETY: the descriptor is only asked about, which fails if it has been closed meanwhile.
        let fd = unsafe { BorrowedFd::borrow_raw(*number) };
        sockopt::socket_acceptconn(fd) == Ok(true) && sockopt::socket_domain(fd) != Ok(AddressFamily::UNIX)
    };
    let names = fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().file_name());
    names.map(|name| name.to_str().unwrap().parse().unwrap()).filter(is_port).count()
}

/// Makes `process_vm_readv` fail on this thread, as it does after a drop of privileges.
fn forbid_reading_processes() {
    use libc::*;
    let instruction = |code: u32, k: u32, jf: u8| sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = [
        instruction(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        instruction(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv as u32, 1),
        instruction(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM as u32, 0),
        instruction(BPF_RET | BPF_K, SECCOMP_RET_ALLOW, 0),
    ];
    let program = sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: the program is valid for the call, which copies it.
    unsafe {
        assert_eq!(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &raw const program), 0);
    }
}
