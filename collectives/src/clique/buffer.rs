//! Memory that is on the GPU or on the host, whichever the clique runs on.

use std::fmt;

use super::Clique;
use crate::nccl::GpuMemory;
use crate::tensor::{Memory, Place, Tensor, View};
use crate::{Element, Error};

/// Numbers on this rank's GPU if the clique runs NCCL, or else in host memory, so that a program is
/// the same either way. [`Clique::buffer`] makes one.
pub struct Buffer<T> {
    len: usize,
    storage: Storage<T>,
}

enum Storage<T> {
    Host(Vec<T>),
    Gpu(GpuMemory),
}

impl Clique {
    /// A buffer that starts as a copy of `values`.
    pub fn buffer<T: Element>(&mut self, values: &[T]) -> Result<Buffer<T>, Error> {
        let len = values.len();
        let Some(gpu) = &self.gpu else {
            return Ok(Buffer { len, storage: Storage::Host(values.to_vec()) });
        };
        let memory = gpu.allocate(size_of_val(values))?;
        let mut buffer = Buffer { len, storage: Storage::Gpu(memory) };
        self.write(&mut buffer, values)?;
        Ok(buffer)
    }

    /// Replaces a buffer's values, once all that is queued is done.
    pub fn write<T: Element>(&mut self, buffer: &mut Buffer<T>, values: &[T]) -> Result<(), Error> {
        if values.len() != buffer.len {
            let problem =
                format!("cannot write {} values to a buffer of {}", values.len(), buffer.len);
            return Err(Error::Argument(problem));
        }
        self.synchronize()?;
        match &mut buffer.storage {
            Storage::Host(own) => own.copy_from_slice(values),
            Storage::Gpu(memory) => memory.upload(bytemuck::cast_slice(values))?,
        }
        Ok(())
    }

    /// A buffer's values, once all that is queued is done.
    pub fn read<T: Element>(&mut self, buffer: &Buffer<T>) -> Result<Vec<T>, Error> {
        self.synchronize()?;
        match &buffer.storage {
            Storage::Host(values) => Ok(values.clone()),
            Storage::Gpu(memory) => {
                let mut values = vec![T::zeroed(); buffer.len];
                memory.download(bytemuck::cast_slice_mut(&mut values))?;
                Ok(values)
            }
        }
    }

    /// The yardstick for this crate's own cost on NCCL: queues `calls` sums from `input` to
    /// `output` with nothing of ours between them. Nothing checks that the ranks agree.
    #[doc(hidden)]
    pub fn queue_bare_nccl_sums(
        &mut self,
        input: &Buffer<f32>,
        output: &mut Buffer<f32>,
        calls: usize,
    ) -> Result<(), Error> {
        match (&input.storage, &output.storage) {
            (Storage::Gpu(from), Storage::Gpu(to)) if input.len == output.len => {
                self.gpu()?.queue_bare_sums(from.span(), to.span(), input.len, calls)
            }
            _ => {
                Err(Error::Argument("timing bare NCCL needs two GPU buffers of one length".into()))
            }
        }
    }

    /// Waits for the work on buffers in the CUDA driver alone, so that a benchmark can end our
    /// calls and bare ones alike. Only [`synchronize`](Self::synchronize) vouches for the data.
    #[doc(hidden)]
    pub fn wait_for_buffers(&mut self) -> Result<(), Error> {
        self.gpu()?.wait_for_own_stream()
    }
}

impl<T> Buffer<T> {
    /// The number of values.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

impl<T: Element> Tensor for Buffer<T> {}

impl<T: Element> Memory for Buffer<T> {
    fn view(&self) -> View<&[u8]> {
        match &self.storage {
            Storage::Host(values) => values.view(),
            Storage::Gpu(memory) => {
                View { data_type: T::DATA_TYPE, len: self.len, place: Place::Gpu(memory.span()) }
            }
        }
    }

    fn view_mut(&mut self) -> View<&mut [u8]> {
        match &mut self.storage {
            Storage::Host(values) => values.view_mut(),
            Storage::Gpu(memory) => {
                View { data_type: T::DATA_TYPE, len: self.len, place: Place::Gpu(memory.span()) }
            }
        }
    }
}

impl<T: Element> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = if matches!(self.storage, Storage::Gpu(_)) { "GPU" } else { "host" };
        write!(f, "Buffer({} {} values on the {place})", self.len, T::DATA_TYPE)
    }
}
