//! Holds up a stream, as a long kernel of the program's would, on a GPU of any speed.
//!
//! The stream gets a receive, on a communicator of its own, from a host rank that sends when the time is up.

use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

use convoke::{Collectives, Communicator, DataType, Device, Request};

use crate::runtime::{Stream, Words};

pub struct Delays {
    gpu: Communicator,
    word: Words,
    /// For each hold: its time, and a channel that disconnects if it is to end sooner.
    holds: Sender<(Duration, Receiver<()>)>,
}

pub struct Hold(Sender<()>);

impl Delays {
    pub fn new(gpu: Device) -> Self {
        let [gpu, host] = Communicator::threads(&[gpu, Device::Host]).unwrap().try_into().unwrap();
        let (holds, queue) = mpsc::channel::<(Duration, Receiver<()>)>();
        thread::spawn(move || {
            for (time, ended) in queue {
                let _ = ended.recv_timeout(time);
                // It fails only once the process is ending.
                let _ = host.send(&[0u32], 0);
            }
        });
        Self { gpu, word: Words::allocate(1), holds }
    }

    pub fn hold(&self, stream: Stream, time: Duration) -> Hold {
        let (hold, ended) = mpsc::channel();
        self.holds.send((time, ended)).unwrap();
        // SAFETY: the word is never freed, and only these receives use it.
        unsafe { self.gpu.submit(Request::receive(self.word.0 as _, 1, DataType::U32, 1), stream.0 as _) }
            .unwrap();
        Hold(hold)
    }
}

impl Hold {
    /// Lets it last its whole time.
    pub fn run_out(self) {
        std::mem::forget(self.0);
    }
}
