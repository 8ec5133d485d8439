//! A rank's memory and streams, on the host or a GPU.
//!
//! All is made before any rank starts, since on a GPU an allocation can wait for a peer's kernel.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use convoke::{Device, DeviceBuffer, Stream};

pub enum Station {
    Host(Vec<u128>),
    /// With a buffer of each power of two, since a buffer is only copied whole.
    Gpu(Vec<DeviceBuffer<u8>>, Arc<[Stream; 2]>),
}

impl Station {
    /// For images of up to `room` bytes. It takes its streams from any of `neighbours` on its device.
    pub fn new(device: Device, room: usize, neighbours: &[Self]) -> Self {
        if device == Device::Host {
            return Self::Host(vec![0; room / 16]);
        }
        let shared = neighbours.iter().find_map(|neighbour| match neighbour {
            Self::Gpu(_, streams) if streams[0].device() == device => Some(streams.clone()),
            _ => None,
        });
        let buffers =
            (16..=room.ilog2()).map(|bit| DeviceBuffer::zeroed(device, 1 << bit).unwrap()).collect();
        Self::Gpu(buffers, shared.unwrap_or_else(|| Arc::new([(); 2].map(|()| Stream::new(device).unwrap()))))
    }

    /// Empty on the host.
    pub fn streams(&self) -> &[Stream] {
        match self {
            Self::Host(_) => &[],
            Self::Gpu(_, streams) => &streams[..],
        }
    }

    pub fn raw_stream(&self, index: usize) -> *mut c_void {
        self.streams().get(index).map_or(ptr::null_mut(), Stream::as_raw)
    }

    /// Returns the address of the copy, which is the same for every image of that length.
    pub fn load(&mut self, image: &[u8]) -> *mut u8 {
        match self {
            Self::Host(memory) => {
                bytemuck::cast_slice_mut(memory)[..image.len()].copy_from_slice(image);
                memory.as_mut_ptr().cast()
            }
            Self::Gpu(buffers, streams) => {
                let buffer = buffers.iter_mut().find(|buffer| buffer.len() == image.len()).unwrap();
                buffer.write(&streams[0], image).unwrap();
                buffer.as_mut_ptr()
            }
        }
    }

    /// What has become of the image of `len` bytes, once the streams are through.
    pub fn unload(&self, len: usize) -> Vec<u8> {
        match self {
            Self::Host(memory) => bytemuck::cast_slice(memory)[..len].to_vec(),
            Self::Gpu(buffers, streams) => {
                streams[1].synchronize().unwrap();
                let buffer = buffers.iter().find(|buffer| buffer.len() == len).unwrap();
                buffer.to_vec(&streams[0]).unwrap()
            }
        }
    }
}
