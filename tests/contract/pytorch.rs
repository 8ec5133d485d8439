//! The calls of PyTorch's backend `nccl2`, which is its `nccl` from 2.15 on, in their order and on their streams.

use std::ffi::c_int;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use crate::job::{Site, at_both_sites};
use crate::nccl::*;
use crate::rank::{A_WHILE, Rank, expect};
use crate::runtime::{Event, Stream, Words};
use crate::support::wait_until;

const RANKS: usize = 3;
const COUNT: usize = 3000;
/// A program that chooses no stream has the null stream.
const CURRENT: Stream = Stream::NULL;

at_both_sites!(a_process_group_makes_every_call, a_process_group_is_reconfigured);

/// A process group.
struct Backend {
    comm: Comm,
    /// For calls with `async_op=True`.
    internal: Stream,
    /// The watchdog polls the communicator until this is empty.
    watched: Arc<Mutex<Option<Comm>>>,
}

impl Backend {
    /// `status` is what the function that made `comm` returned.
    fn new(comm: Comm, status: Code, rank: usize, ranks: usize) -> Self {
        settle(comm, status);
        let (mut told_rank, mut told_ranks) = (-1, -1);
        ncclCommUserRank(comm, &mut told_rank).ok();
        ncclCommCount(comm, &mut told_ranks).ok();
        assert_eq!((told_rank, told_ranks), (rank as c_int, ranks as c_int));
        let watched = Arc::new(Mutex::new(Some(comm)));
        let watchdog = watched.clone();
        thread::spawn(move || {
            while watchdog.lock().unwrap().inspect(|comm| comm.state().ok()).is_some() {
                thread::sleep(Duration::from_millis(5));
            }
        });
        Self { comm, internal: Stream::new(), watched }
    }

    fn init(me: &Rank, config: &Config) -> Self {
        let (id, mut comm) = (me.share_id(|id| ncclGetUniqueId(id).ok()), Comm::NULL);
        let status = ncclCommInitRankConfig(&mut comm, RANKS as c_int, id, me.rank as c_int, Some(config));
        Self::new(comm, status, me.rank, RANKS)
    }

    /// Makes `calls` with `async_op=True`, and gives the event that `work.wait()` has a stream wait for.
    fn start(&self, current: Stream, calls: impl FnOnce(Comm, Stream)) -> Event {
        self.internal.follow(current);
        calls(self.comm, self.internal);
        self.internal.record()
    }

    /// Makes `calls` with `async_op=True`, waits, and reads `count` words of `output`.
    fn result(&self, output: Words, count: usize, calls: impl FnOnce(Comm, Stream)) -> Vec<u32> {
        CURRENT.wait_for(&self.start(CURRENT, calls));
        CURRENT.read(output, count)
    }

    fn check_works(&self, me: &Rank, ranks: usize) {
        let data = me.filled(1, COUNT);
        self.comm.sum(data, data, COUNT, CURRENT);
        expect(self.comm, CURRENT, data, COUNT, ranks as u32);
    }

    /// Stops the watchdog.
    fn retire(self) -> Comm {
        self.watched.lock().unwrap().take().unwrap()
    }
}

fn settle(comm: Comm, status: Code) {
    if status != Code::IN_PROGRESS {
        status.ok();
    }
    wait_until("the communicator is ready", || comm.state() != Code::IN_PROGRESS);
    comm.state().ok();
}

fn a_process_group_makes_every_call(site: Site) {
    site.job(RANKS).run(|me| {
        let mut config = Config::new();
        config.name = c"default_pg".as_ptr();
        let world = Backend::init(me, &config);
        // The allocator's hook registers every segment.
        let (segment, mut registration) = (me.filled(0, COUNT), 0);
        ncclCommRegister(world.comm, segment, 4 * COUNT, &mut registration).ok();
        // A barrier.
        ncclAllReduce(segment, segment, 1, FLOAT32, SUM, world.comm, CURRENT).ok();
        CURRENT.synchronize();

        collectives(me, &world);
        lists_and_transfers(me, &world);
        a_graph_beside_a_call(me, &world);
        a_memory_pool(me, &world);

        let (is_member, mut child) = (me.rank != 1, Comm::NULL);
        let (color, key) = if is_member { (0, me.rank / 2) } else { (NO_COLOR, me.rank) };
        let status = ncclCommSplit(world.comm, color, key as c_int, &mut child, Some(&config));
        settle(world.comm, status);
        if is_member {
            let pair = Backend::new(child, status, key, 2);
            pair.check_works(me, 2);
            ncclCommDestroy(pair.retire()).ok();
        }

        ncclCommSuspend(world.comm, SUSPEND_MEM).ok();
        assert_eq!(world.comm.figure(Figure::IsSuspended), 1);
        ncclCommResume(world.comm).ok();
        world.check_works(me, RANKS);

        // A rank that is through does not wait, and the others' watchdogs must not mind.
        thread::sleep(A_WHILE * me.rank as u32);
        ncclCommDeregister(world.comm, registration).ok();
        ncclCommDestroy(world.retire()).ok();
    });
}

fn collectives(me: &Rank, world: &Backend) {
    let rank = me.rank as u32;
    let (input, output) = (me.upload(&[1, 10, 100].map(|x| x << rank)), me.filled(0, RANKS));
    let gathered = world.result(output, 3, |comm, on| ncclAllGather(input, output, 1, UINT32, comm, on).ok());
    assert_eq!(gathered, [1, 2, 4]);
    let part =
        world.result(output, 1, |comm, on| ncclReduceScatter(input, output, 1, UINT32, SUM, comm, on).ok());
    assert_eq!(part, [7 * 10u32.pow(rank)]);
    let swapped = world.result(output, 3, |comm, on| ncclAlltoAll(input, output, 1, UINT32, comm, on).ok());
    assert_eq!(swapped, [1, 2, 4].map(|x| x * 10u32.pow(rank)));
    let at_root = if rank == 2 { input } else { Words::NULL };
    ncclReduce(input, at_root, 3, UINT32, SUM, 2, world.comm, CURRENT).ok();
    assert_eq!(
        world.result(input, 3, |comm, on| ncclBcast(input, 3, UINT32, 2, comm, on).ok()),
        [7, 70, 700]
    );
    // An empty tensor has no memory.
    world.comm.sum(Words::NULL, Words::NULL, 0, CURRENT);
}

fn lists_and_transfers(me: &Rank, world: &Backend) {
    let (rank, output) = (me.rank, me.filled(0, RANKS));
    let floats = me.upload(&[1f32, 10., 100.].map(|x| (x * (rank + 1) as f32).to_bits()));
    // An all-gather into a list is a group of broadcasts.
    let gathered = world.result(output, RANKS, |comm, on| {
        let from = |root| ncclBroadcast(floats, output.at(root), 1, FLOAT32, root as c_int, comm, on).ok();
        group(|| (0..RANKS).for_each(from));
    });
    assert_eq!(gathered, [1f32, 2., 3.].map(f32::to_bits));
    // A reduce-scatter of a list is a group of reduces, whose operators end before the group does.
    let part = world.result(output, 1, |comm, on| {
        let to = |root| {
            let (mut op, at_root) = (0, if root == rank { output } else { Words::NULL });
            ncclRedOpCreatePreMulSum(&mut op, &0.5, FLOAT32, HOST_SCALAR, comm).ok();
            ncclReduce(floats.at(root), at_root, 1, FLOAT32, op, root as c_int, comm, on).ok();
            ncclRedOpDestroy(op, comm).ok();
        };
        group(|| (0..RANKS).for_each(to));
    });
    assert_eq!(part, [[3f32, 30., 300.][rank].to_bits()]);

    // An uneven all-to-all has a send and a receive for every rank, itself and empty ones included.
    let input = me.filled(rank as u32 + 1, RANKS);
    let (output, count) = (me.filled(0, RANKS), |from, to| usize::from(from <= to));
    let got = world.result(output, RANKS, |comm, on| {
        group(|| {
            for peer in 0..RANKS {
                comm.send(input.at(peer), count(rank, peer), peer, on);
                comm.receive(output.at(peer), count(peer, rank), peer, on);
            }
        });
    });
    assert_eq!(got, [0, 1, 2].map(|from| (count(from, rank) * (from + 1)) as u32));
    // In a scatter only the root has a group.
    let got = world.result(input, 1, |comm, on| match rank {
        0 => group(|| (1..RANKS).for_each(|peer| comm.send(input, 1, peer, on))),
        _ => comm.receive(input, 1, 0, on),
    });
    assert_eq!(got, [1]);
}

/// `work = dist.all_reduce(other, async_op=True); graph.replay(); work.wait()`
fn a_graph_beside_a_call(me: &Rank, world: &Backend) {
    let [input, output, other] = [1, 0, 1000].map(|value| me.filled(value, COUNT));
    let graph = me.capture(|| {
        me.stream.wait_for(&world.start(me.stream, |comm, on| comm.sum(input, output, COUNT, on)))
    });
    for turn in 1..=RANKS {
        if me.rank == turn - 1 {
            me.delay(world.internal, A_WHILE);
        }
        let work = world.start(CURRENT, |comm, on| comm.sum(other, other, COUNT, on));
        CURRENT.replay(&graph);
        CURRENT.wait_for(&work);
        expect(world.comm, CURRENT, output, COUNT, 3);
        expect(world.comm, CURRENT, other, COUNT, 1000 * 3u32.pow(turn as u32));
    }
}

fn a_memory_pool(me: &Rank, world: &Backend) {
    let (comm, count, mut segment) = (world.comm, 1 << 19, Words::NULL);
    let (mut registration, mut window) = (0, 0);
    ncclMemAlloc(&mut segment, 4 * count).ok();
    ncclCommRegister(comm, segment, 4 * count, &mut registration).ok();
    ncclCommWindowRegister(comm, segment, 4 * count, &mut window, SYMMETRIC).ok();
    assert_ne!(window, 0, "PyTorch takes a null window for a lack of support");
    CURRENT.write(segment, &vec![1 << me.rank; count]);
    comm.sum(segment, segment, count, CURRENT);
    expect(comm, CURRENT, segment, count, 7);
    ncclCommWindowDeregister(comm, window).ok();
    ncclCommDeregister(comm, registration).ok();
    ncclMemFree(segment).ok();
}

/// Each time rank 2 is late for a call, and the others give up on it.
fn a_process_group_is_reconfigured(site: Site) {
    site.job(RANKS).run(|me| {
        let (mut config, data) = (Config::new(), me.filled(1, COUNT));
        let give_up = |world: Backend| {
            world.check_works(me, RANKS);
            me.meet();
            let work =
                (me.rank != 2).then(|| world.start(CURRENT, |comm, on| comm.sum(data, data, COUNT, on)));
            let comm = world.retire();
            me.meet();
            settle(comm, ncclCommRevoke(comm, 0));
            work.iter().for_each(|work| CURRENT.wait_for(work));
            CURRENT.synchronize();
            comm
        };
        // By default all ranks start afresh.
        ncclCommAbort(give_up(Backend::init(me, &config))).ok();
        config.blocking = 0;
        let old = give_up(Backend::init(me, &config));

        // With TORCH_NCCL2_RECONFIGURE_SHRINK_GROW=1 the others shrink, and grow by the rank that comes back.
        let (mut small, mut large) = (Comm::NULL, Comm::NULL);
        if me.rank != 2 {
            let status = ncclCommShrink(old, &2, 1, &mut small, &config, SHRINK_ABORT);
            settle(old, status);
            settle(small, status);
        }
        ncclCommAbort(old).ok();
        let id = me.share_id(|id| ncclCommGetUniqueId(small, id).ok());
        let (id, rank) = if me.rank == 2 { (Some(&id), 2) } else { (None, -1) };
        let status = ncclCommGrow(small, RANKS as c_int, id, rank, &mut large, &config);
        if me.rank != 2 {
            settle(small, status);
        }
        let world = Backend::new(large, status, me.rank, RANKS);
        ncclCommAbort(small).ok();
        world.check_works(me, RANKS);
        ncclCommDestroy(world.retire()).ok();
    });
}
