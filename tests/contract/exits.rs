//! Processes that exit at a random moment, while another thread captures, replays and destroys graphs.

use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{env, mem, process, thread};

use convoke::{Collectives, Communicator, DataType, Device, Op, Request, Result};

use crate::job::{Site, at_both_sites, end_at_a_panic};
use crate::random::Random;
use crate::runtime::{CaptureMode, Stream, Words, use_gpu};
use crate::support::{Process, role, this_test};

const OWN_STATUS: i32 = 7;
const COUNT: usize = 1000;

/// Held for each of the program's own calls to the runtime. It stops making those before it exits, as it must.
/// Its calls to convoke go on.
static RUNTIME: Mutex<()> = Mutex::new(());
static STEPS: AtomicUsize = AtomicUsize::new(0);

at_both_sites!(processes_that_exit_with_graphs_alive_neither_crash_nor_hang);

/// `CONVOKE_TEST_STRESS` gives the number of processes.
fn processes_that_exit_with_graphs_alive_neither_crash_nor_hang(site: Site) {
    if let Some(seed) = role() {
        exit_at_random(&seed);
    }
    let Some(variables) = site.variables() else { return };
    let _turn = site.reserve();
    for seed in 0..env::var("CONVOKE_TEST_STRESS").map_or(24, |runs| runs.parse().unwrap()) {
        let ended = Process::run(this_test(seed).envs(variables.clone()));
        let is_clean = !ended.output.contains("panicked") && !ended.output.contains("has not returned");
        assert!(ended.status.code() == Some(OWN_STATUS) && is_clean, "seed {seed}: {ended}");
    }
}

fn exit_at_random(seed: &str) -> ! {
    end_at_a_panic();
    use_gpu(0);
    let (mut random, mut churns) = (Random::new(seed), Random::new((seed, "churn")));
    thread::spawn(move || {
        let (gpu, stream, data) = own(|| (use_gpu(0), Stream::new(), Words::allocate(COUNT)));
        let error = std::iter::repeat_with(|| churn(gpu, stream, data, &mut churns)).find_map(Result::err);
        assert!(RUNTIME.try_lock().is_err(), "a call failed before the exit: {error:?}");
    });
    let steps = 3 + random.below(20);
    while STEPS.load(Relaxed) < steps {
        thread::sleep(Duration::from_micros(50));
    }
    let longest = 1 << random.below(13);
    thread::sleep(Duration::from_micros(random.below(longest) as u64));
    mem::forget(RUNTIME.lock());
    process::exit(OWN_STATUS)
}

/// The peer is a host rank, so that no launch waits for another on the same GPU.
fn churn(gpu: Device, stream: Stream, data: Words, random: &mut Random) -> Result<()> {
    let ranks = Communicator::threads(&[gpu, Device::Host])?;
    own(|| stream.begin_capture(CaptureMode::ThreadLocal));
    let request = Request::all_reduce(data.0 as _, data.0 as _, COUNT, DataType::U32, Op::Sum);
    // SAFETY: the buffer is never freed, and only this stream uses it.
    unsafe { ranks[0].submit(request, stream.0 as _) }?;
    // An error must not destroy it behind the lock's back.
    let mut graph = own(|| mem::ManuallyDrop::new(Some(stream.end_capture())));
    let replay = || own(|| graph.iter().for_each(|graph| stream.replay(graph)));
    for _ in 0..random.below(3) {
        replay();
        ranks[1].all_reduce_in_place(&mut [1u32; COUNT], Op::Sum)?;
    }
    // This replay waits for a peer that never comes.
    if random.one_in(2) {
        replay();
        own(|| thread::sleep(Duration::from_millis(2)));
        ranks[0].abort();
    }
    // The graph ends before its communicator, after it, or never.
    let fate = random.below(3);
    own(|| drop(graph.take_if(|_| fate == 0)));
    drop(ranks);
    own(|| drop(graph.take_if(|_| fate == 1)));
    Ok(())
}

fn own<T>(calls: impl FnOnce() -> T) -> T {
    let _lock = RUNTIME.lock();
    let outcome = calls();
    STEPS.fetch_add(1, Relaxed);
    outcome
}
