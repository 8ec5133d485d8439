//! Data-parallel training: each rank has its own samples, and all step along the average gradient.
//!
//! ```text
//! cargo run --example train                    # four threads
//! mpirun -np 3 target/debug/examples/train     # or any launcher's processes
//! ```
#![allow(clippy::disallowed_methods, reason = "these threads are the program's, not the library's")]

mod model;

use std::thread;

use convoke::{Collectives, Communicator, Device, Op, Result};

const THREADS: usize = 4;
const STEPS: u32 = 100;

fn main() -> Result<()> {
    let launched = Communicator::from_env(|_| Device::Host)?;
    if launched.ranks() > 1 {
        return train(launched);
    }
    let ranks = Communicator::threads(&[Device::Host; THREADS])?;
    let threads: Vec<_> = ranks.into_iter().map(|rank| thread::spawn(|| train(rank))).collect();
    threads.into_iter().try_for_each(|thread| thread.join().unwrap())
}

fn train(communicator: Communicator) -> Result<()> {
    // Every rank gets the same bits, so weights that start equal stay equal.
    let mut weights = model::Weights::default();
    for step in 0..=STEPS {
        let (loss, mut gradient) = model::loss_and_gradient(&weights, communicator.rank(), step);
        communicator.all_reduce_in_place(&mut gradient, Op::Avg)?;
        model::descend(&mut weights, &gradient);

        if step % 20 == 0 {
            let mut mean = [0.0];
            communicator.reduce(&[loss], &mut mean, Op::Avg, 0)?;
            if communicator.rank() == 0 {
                println!("step {step:3} on {} ranks: loss {:.2e}", communicator.ranks(), mean[0]);
            }
        }
    }
    Ok(())
}
