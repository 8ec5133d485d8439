//! What can stand for a buffer: slices in host memory, and [`DeviceBuffer`]s.

use super::Element;
use crate::device::Device;
use crate::device::gpu::DeviceBuffer;

/// Elements that a call can read: a slice, an array or a vector, or a [`DeviceBuffer`].
pub trait Buffer<T: Element> {
    #[doc(hidden)]
    fn span(&self) -> Span;
}

/// Elements that a call can write: a slice, an array or a vector, or a [`DeviceBuffer`].
pub trait BufferMut<T: Element> {
    #[doc(hidden)]
    fn span_mut(&mut self) -> Span;
}

/// Where a buffer is. Unnameable outside, which seals the traits above.
#[derive(Clone, Copy)]
pub struct Span {
    pub(super) start: *mut u8,
    /// In elements.
    pub(super) len: usize,
    pub(super) device: Device,
}

impl Span {
    /// The address of element `index`.
    pub(super) fn at<T>(self, index: usize) -> *mut u8 {
        self.start.wrapping_add(index * size_of::<T>())
    }
}

impl<T: Element, B: AsRef<[T]> + ?Sized> Buffer<T> for B {
    fn span(&self) -> Span {
        let slice = self.as_ref();
        Span { start: slice.as_ptr().cast_mut().cast(), len: slice.len(), device: Device::Host }
    }
}

impl<T: Element, B: AsMut<[T]> + ?Sized> BufferMut<T> for B {
    fn span_mut(&mut self) -> Span {
        let slice = self.as_mut();
        Span { start: slice.as_mut_ptr().cast(), len: slice.len(), device: Device::Host }
    }
}

impl<T: Element> Buffer<T> for DeviceBuffer<T> {
    fn span(&self) -> Span {
        Span { start: self.as_ptr().cast_mut().cast(), len: self.len(), device: self.device() }
    }
}

impl<T: Element> BufferMut<T> for DeviceBuffer<T> {
    fn span_mut(&mut self) -> Span {
        self.span()
    }
}
