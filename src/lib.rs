//! Collective communication across AMD GPUs, NVIDIA GPUs and host memory.

mod algorithms;
mod bootstrap;
mod call;
mod communicator;
mod config;
mod device;
mod error;
mod executor;
mod ffi;
mod group;
mod logging;
mod number;
mod request;
mod schedule;
mod status;

pub use bootstrap::UniqueId;
pub use call::MAX_RANKS;
pub use communicator::{Communicator, Transport};
pub use device::gpu::{DeviceBuffer, Graph, Stream};
pub use device::{Device, MemoryInfo};
pub use error::{Error, ErrorKind, Result};
pub use group::{Group, Pending};
pub use number::{DataType, Op};
pub use request::{Request, Scalar};
