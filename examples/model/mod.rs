//! What the examples train: a linear model, on samples that are made up as they are needed.

use std::array;
use std::hash::{DefaultHasher, Hash, Hasher};

const FEATURES: usize = 16;
const BATCH: usize = 32;
const LEARNING_RATE: f32 = 0.2;

pub type Weights = [f32; FEATURES];

/// The mean squared error on a batch, and its gradient. Each rank and step has a batch of its own.
pub fn loss_and_gradient(weights: &Weights, rank: usize, step: u32) -> (f32, Weights) {
    let (mut loss, mut gradient) = (0.0, Weights::default());
    for sample in 0..BATCH {
        let features: Weights = array::from_fn(|index| noise((rank, step, sample, index)));
        let miss: f32 = (0..FEATURES).map(|index| (weights[index] - truth(index)) * features[index]).sum();
        loss += miss * miss / BATCH as f32;
        for (slope, feature) in gradient.iter_mut().zip(features) {
            *slope += 2.0 * miss * feature / BATCH as f32;
        }
    }
    (loss, gradient)
}

pub fn descend(weights: &mut Weights, gradient: &Weights) {
    for (weight, slope) in weights.iter_mut().zip(gradient) {
        *weight -= LEARNING_RATE * slope;
    }
}

/// The weight that training should find.
fn truth(index: usize) -> f32 {
    3.0 * noise(index)
}

/// A number between -1 and 1.
fn noise(seed: impl Hash) -> f32 {
    let mut hasher = DefaultHasher::new();
    seed.hash(&mut hasher);
    hasher.finish() as i64 as f32 / i64::MAX as f32
}
