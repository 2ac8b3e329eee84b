//! Where a tensor's elements are.

use std::ffi::c_void;

use crate::{DataType, Element, Error};

/// Numbers that an operation can work on: a slice, array or `Vec` of an [`Element`] type, a
/// [`Buffer`](crate::Buffer) or a [`RawTensor`].
pub trait Tensor: Memory {}

/// Shows a tensor's memory. Other crates cannot name this trait, which seals `Tensor`.
pub trait Memory {
    #[doc(hidden)]
    fn view(&self) -> View<&[u8]>;
    #[doc(hidden)]
    fn view_mut(&mut self) -> View<&mut [u8]>;
}

/// A tensor's type, length and memory. `Bytes` is `&[u8]` or `&mut [u8]`.
pub struct View<Bytes> {
    pub(crate) data_type: DataType,
    pub(crate) len: usize,
    pub(crate) place: Place<Bytes>,
}

pub(crate) enum Place<Bytes> {
    Host(Bytes),
    Gpu(GpuSpan),
}

/// Memory on this rank's GPU, and the stream that orders work on it.
#[derive(Clone, Copy)]
pub(crate) struct GpuSpan {
    pub address: u64,
    pub stream: usize,
}

impl<T: Element> Tensor for [T] {}

impl<T: Element> Memory for [T] {
    fn view(&self) -> View<&[u8]> {
        View {
            data_type: T::DATA_TYPE,
            len: self.len(),
            place: Place::Host(bytemuck::cast_slice(self)),
        }
    }

    fn view_mut(&mut self) -> View<&mut [u8]> {
        let len = self.len();
        View { data_type: T::DATA_TYPE, len, place: Place::Host(bytemuck::cast_slice_mut(self)) }
    }
}

/// Makes a tensor of a type that can be sliced.
macro_rules! as_slice {
    ($owner:ty $(, $len:ident)?) => {
        impl<T: Element $(, const $len: usize)?> Tensor for $owner {}

        impl<T: Element $(, const $len: usize)?> Memory for $owner {
            fn view(&self) -> View<&[u8]> {
                self[..].view()
            }

            fn view_mut(&mut self) -> View<&mut [u8]> {
                self[..].view_mut()
            }
        }
    };
}

as_slice!(Vec<T>);
as_slice!([T; LEN], LEN);

/// Which memory a [`RawTensor`] is in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Location {
    /// This process's own.
    Host,
    /// This rank's GPU. Operations are queued on the `cudaStream_t` with this value, and return
    /// before they are done. 0 is the default stream.
    GpuStream(usize),
}

/// Contiguous numbers that another library owns, such as a framework's tensor.
#[derive(Debug)]
pub struct RawTensor {
    address: usize,
    len: usize,
    data_type: DataType,
    location: Location,
}

#[allow(unsafe_code)]
impl RawTensor {
    /// Describes `len` elements at `address`.
    ///
    /// # Safety
    /// While an operation uses it, the memory must be valid and used by nothing else, and writable
    /// if it is an output. An input must not overlap the output. On a GPU that lasts until the
    /// stream has done the work, and the stream must live until the next
    /// [`Clique::synchronize`](crate::Clique::synchronize), if one follows.
    pub unsafe fn new(
        address: *mut c_void,
        len: usize,
        data_type: DataType,
        location: Location,
    ) -> Result<Self, Error> {
        let is_too_long = len > isize::MAX as usize / data_type.bytes();
        if is_too_long || (address.is_null() && len > 0) {
            return Err(Error::Argument(format!("{len} values cannot lie at {address:p}")));
        }
        // A slice needs an address even when it is empty.
        Ok(Self { address: address.expose_provenance().max(1), len, data_type, location })
    }

    /// `slice` turns an address and a number of bytes into `Bytes`, for host memory.
    fn view_with<Bytes>(&self, slice: impl FnOnce(*mut u8, usize) -> Bytes) -> View<Bytes> {
        let Self { address, len, data_type, location } = *self;
        let place = match location {
            Location::Host => {
                let start = std::ptr::with_exposed_provenance_mut(address);
                Place::Host(slice(start, len * data_type.bytes()))
            }
            Location::GpuStream(stream) => Place::Gpu(GpuSpan { address: address as u64, stream }),
        };
        View { data_type, len, place }
    }
}

impl Tensor for RawTensor {}

#[allow(unsafe_code)]
impl Memory for RawTensor {
    fn view(&self) -> View<&[u8]> {
        // SAFETY: the caller of `new` vouched that the memory is valid and not written meanwhile.
        self.view_with(|address, bytes| unsafe { std::slice::from_raw_parts(address, bytes) })
    }

    fn view_mut(&mut self) -> View<&mut [u8]> {
        // SAFETY: the caller of `new` vouched that an output is writable and used by nothing else.
        self.view_with(|address, bytes| unsafe { std::slice::from_raw_parts_mut(address, bytes) })
    }
}
