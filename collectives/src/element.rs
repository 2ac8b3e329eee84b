//! The types of a tensor's elements, and the operators that combine them.

use std::fmt;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

/// A number type that collectives work on; [`DataType`] lists them.
pub trait Element: bytemuck::Pod + Send + Sync + sealed::Sealed {
    /// The type, as a value.
    const DATA_TYPE: DataType;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($variant:ident($number:ident) = $code:literal,)*) => {
        /// The type of a tensor's elements.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum DataType {
            $(#[doc = concat!("`", stringify!($number), "`")] $variant = $code,)*
        }

        impl DataType {
            /// Every type.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The size of one element.
            pub fn bytes(self) -> usize {
                match self {
                    $(Self::$variant => size_of::<$number>(),)*
                }
            }
        }

        impl fmt::Display for DataType {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self {
                    $(Self::$variant => stringify!($number),)*
                })
            }
        }

        $(
            impl sealed::Sealed for $number {}

            impl Element for $number {
                const DATA_TYPE: DataType = DataType::$variant;
            }
        )*
    };
}

// The numbers are those of NCCL's `ncclDataType_t`.
elements! {
    F16(f16) = 6,
    Bf16(bf16) = 9,
    F32(f32) = 7,
    F64(f64) = 8,
    I32(i32) = 2,
    I64(i64) = 4,
    U8(u8) = 1,
}

/// How the ranks' values are combined.
// The numbers are those of NCCL's `ncclRedOp_t`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ReduceOp {
    /// Their sum. Integers wrap around, as they do on a GPU.
    Sum = 0,
    /// Their product. Integers wrap around.
    Product = 1,
    /// The largest.
    Max = 2,
    /// The smallest.
    Min = 3,
    /// Their sum divided by their number. Integers round towards zero.
    Average = 4,
}

impl ReduceOp {
    /// Every operator.
    pub const ALL: &[Self] = &[Self::Sum, Self::Product, Self::Min, Self::Max, Self::Average];
}

impl fmt::Display for ReduceOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Sum => "sum",
            Self::Product => "product",
            Self::Max => "max",
            Self::Min => "min",
            Self::Average => "average",
        })
    }
}
