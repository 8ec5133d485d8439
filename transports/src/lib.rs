//! How bytes get from one rank to another. Knows no collective and no vendor.

mod segment;

pub use segment::{Segment, whole_pages};
