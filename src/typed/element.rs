//! The Rust types that buffers can hold.

use std::fmt;

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};

use crate::device::host::element::{self, Element as _};
use crate::device::host::in_default_float_mode;
use crate::number::DataType;

/// A type that collectives can move and reduce: one for each [`DataType`].
///
/// To move anything else, cast it to bytes.
pub trait Element: Pod + Send + Sync + Sealed {
    /// Its name in a [`Request`](crate::Request).
    const DATA_TYPE: DataType;
}

/// Unnameable outside, so that no other type can claim a [`DataType`] of the wrong size.
pub trait Sealed {}

macro_rules! elements {
    ($($type:ty: $name:ident),*) => {$(
        impl Sealed for $type {}
        impl Element for $type {
            const DATA_TYPE: DataType = DataType::$name;
        }
        const _: () = assert!(size_of::<$type>() == DataType::$name.size());
    )*};
}

elements!(i8: I8, u8: U8, i32: I32, u32: U32, i64: I64, u64: U64);
elements!(f16: F16, bf16: Bf16, f32: F32, f64: F64, F8E4M3: F8E4M3, F8E5M2: F8E5M2);

macro_rules! eight_bit_float {
    ($(#[$docs:meta])* $name:ident) => {
        $(#[$docs])*
        #[derive(Clone, Copy, Default, Pod, Zeroable)]
        #[repr(transparent)]
        pub struct $name(u8);

        impl $name {
            /// The nearest value, and of two the even one. Beyond the largest finite value, that one.
            pub fn from_f32(value: f32) -> Self {
                Self(in_default_float_mode(|| element::$name::narrow(value).0))
            }

            /// The same value, exactly.
            pub fn to_f32(self) -> f32 {
                element::$name(self.0).widen()
            }

            /// The value that has these bits.
            pub const fn from_bits(bits: u8) -> Self {
                Self(bits)
            }

            /// The sign, the exponent and the fraction, from the top.
            pub const fn to_bits(self) -> u8 {
                self.0
            }
        }

        impl PartialEq for $name {
            fn eq(&self, other: &Self) -> bool {
                self.to_f32() == other.to_f32()
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.to_f32().fmt(f)
            }
        }
    };
}

eight_bit_float! {
    /// The OCP 8-bit float with 4 exponent bits and no infinity.
    ///
    /// ```
    /// use convoke::F8E4M3;
    ///
    /// assert_eq!(F8E4M3::from_f32(1.1).to_f32(), 1.125);
    /// assert_eq!(F8E4M3::from_f32(1e6).to_f32(), 448.0);
    /// ```
    F8E4M3
}

eight_bit_float! {
    /// The OCP 8-bit float with 5 exponent bits.
    ///
    /// ```
    /// use convoke::F8E5M2;
    ///
    /// assert_eq!(F8E5M2::from_f32(1.1).to_f32(), 1.0);
    /// assert_eq!(F8E5M2::from_f32(1e6).to_f32(), 57344.0);
    /// ```
    F8E5M2
}
