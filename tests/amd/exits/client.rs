//! A Rust program that starts ranks on two GPUs and ends. mod.rs explains the arguments and the output.

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_int};
use std::process::{self, ExitCode};
use std::{env, thread};

use convoke::{Collectives, Communicator, Device, DeviceBuffer, Op, Result, Stream};

const STATUS: u8 = 42;

thread_local! {
    static KEPT: RefCell<Vec<Communicator>> = const { RefCell::new(Vec::new()) };
}

unsafe extern "C" {
    safe fn atexit(handler: extern "C" fn()) -> c_int;
    fn puts(line: *const c_char) -> c_int;
}

fn main() -> Result<ExitCode> {
    let [_, starter, ending] = &env::args().collect::<Vec<_>>()[..] else { panic!("wrong arguments") };
    atexit(early_handler);
    say(c"buffered");
    // Made before HIP's thread-locals, it is destroyed after them.
    KEPT.take();

    let start = || {
        let first = Device::detect()?;
        Communicator::threads(&[first, Device::Hip(if ending == "error" { 2 } else { 1 })])
    };
    let started = if starter == "main" { start() } else { on_another_thread(start) };
    let ranks = started.inspect_err(|_| _ = atexit(late_handler))?;

    if ending == "exit-on-another" {
        on_another_thread(|| work(&ranks).map(|()| exit()))?;
    }
    if ending == "drop-with-another-thread" {
        return on_another_thread(|| {
            KEPT.set(ranks);
            KEPT.with_borrow(|ranks| work(ranks).map(|()| STATUS.into()))
        });
    }
    work(&ranks)?;
    match ending.as_str() {
        "exit" => exit(),
        "exit-on-a-bystander" => on_another_thread(exit),
        "panic" => panic!("on purpose"),
        "drop-with-the-main-thread" => KEPT.set(ranks),
        _ => {}
    }
    Ok(STATUS.into())
}

fn work(ranks: &[Communicator]) -> Result<()> {
    let equip =
        |rank: &Communicator| Ok((Stream::new(rank.device())?, DeviceBuffer::zeroed(rank.device(), 1)?));
    let mut places: Vec<(Stream, DeviceBuffer<f32>)> = ranks.iter().map(equip).collect::<Result<_>>()?;
    convoke::scope(|scope| {
        for (rank, (stream, buffer)) in ranks.iter().zip(&mut places) {
            scope.with(rank).on(stream).all_reduce_in_place(buffer, Op::Sum)?;
        }
        Result::Ok(())
    })?;
    atexit(late_handler);
    Ok(())
}

fn exit() {
    process::exit(STATUS.into())
}

fn on_another_thread<T: Send>(body: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(body).join().unwrap())
}

extern "C" fn early_handler() {
    say(c"early handler");
}

extern "C" fn late_handler() {
    say(c"late handler");
}

/// Prints a line into C's buffer, which only an orderly exit flushes.
fn say(line: &CStr) {
    // SAFETY: the string ends in a NUL.
    unsafe { puts(line.as_ptr()) };
}
