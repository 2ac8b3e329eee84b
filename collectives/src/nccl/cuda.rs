//! As much of the CUDA driver as it takes to give NCCL a device, a stream and memory.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::path::Path;
use std::ptr::null;
use std::sync::{Arc, OnceLock};

use super::watch::Deadline;
use super::{function, load_forever, text};
use crate::Error;
use crate::link::Lineage;
use crate::tensor::GpuSpan;

type Status = c_int;
// Handles are pointers that only the driver follows.
type Context = usize;
pub(super) type Stream = usize;
pub(super) type DevicePointer = u64;

const NOT_READY: Status = 600;
/// `CU_STREAM_NON_BLOCKING`: our stream does not wait for the program's work on the default one.
const INDEPENDENT: c_uint = 1;

pub(crate) struct Cuda {
    init: unsafe extern "C" fn(c_uint) -> Status,
    error_string: unsafe extern "C" fn(Status, *mut *const c_char) -> Status,
    device_count: unsafe extern "C" fn(*mut c_int) -> Status,
    device: unsafe extern "C" fn(*mut c_int, c_int) -> Status,
    retain_context: unsafe extern "C" fn(*mut Context, c_int) -> Status,
    push_context: unsafe extern "C" fn(Context) -> Status,
    pop_context: unsafe extern "C" fn(*mut Context) -> Status,
    create_stream: unsafe extern "C" fn(*mut Stream, c_uint) -> Status,
    query_stream: unsafe extern "C" fn(Stream) -> Status,
    destroy_stream: unsafe extern "C" fn(Stream) -> Status,
    allocate: unsafe extern "C" fn(*mut DevicePointer, usize) -> Status,
    free: unsafe extern "C" fn(DevicePointer) -> Status,
    upload: unsafe extern "C" fn(DevicePointer, *const c_void, usize, Stream) -> Status,
    download: unsafe extern "C" fn(*mut c_void, DevicePointer, usize, Stream) -> Status,
    copy: unsafe extern "C" fn(DevicePointer, DevicePointer, usize, Stream) -> Status,
    allocate_on_stream: unsafe extern "C" fn(*mut DevicePointer, usize, Stream) -> Status,
    free_on_stream: unsafe extern "C" fn(DevicePointer, Stream) -> Status,
    synchronize_stream: unsafe extern "C" fn(Stream) -> Status,
    synchronize_context: unsafe extern "C" fn() -> Status,
}

impl Cuda {
    /// Loads and starts the driver, once.
    pub fn load() -> Result<&'static Self, Error> {
        static LOADED: OnceLock<Result<Cuda, Error>> = OnceLock::new();
        let start = || {
            let cuda = Self::open()
                .map_err(|problem| Error::Library { library: "the CUDA driver", problem })?;
            // SAFETY: it takes only flags, which must be 0.
            cuda.check("cuInit", unsafe { (cuda.init)(0) })?;
            Ok(cuda)
        };
        LOADED.get_or_init(start).as_ref().map_err(Clone::clone)
    }

    fn open() -> Result<Self, String> {
        let library = load_forever(Path::new("libcuda.so.1"))?;
        // SAFETY: the signatures are those of `cuda.h`, and the library is never unloaded.
        unsafe {
            Ok(Self {
                init: function(library, "cuInit")?,
                error_string: function(library, "cuGetErrorString")?,
                device_count: function(library, "cuDeviceGetCount")?,
                device: function(library, "cuDeviceGet")?,
                retain_context: function(library, "cuDevicePrimaryCtxRetain")?,
                push_context: function(library, "cuCtxPushCurrent_v2")?,
                pop_context: function(library, "cuCtxPopCurrent_v2")?,
                create_stream: function(library, "cuStreamCreate")?,
                query_stream: function(library, "cuStreamQuery")?,
                destroy_stream: function(library, "cuStreamDestroy_v2")?,
                allocate: function(library, "cuMemAlloc_v2")?,
                free: function(library, "cuMemFree_v2")?,
                upload: function(library, "cuMemcpyHtoDAsync_v2")?,
                download: function(library, "cuMemcpyDtoHAsync_v2")?,
                copy: function(library, "cuMemcpyDtoDAsync_v2")?,
                allocate_on_stream: function(library, "cuMemAllocAsync")?,
                free_on_stream: function(library, "cuMemFreeAsync")?,
                synchronize_stream: function(library, "cuStreamSynchronize")?,
                synchronize_context: function(library, "cuCtxSynchronize")?,
            })
        }
    }

    /// The GPUs that this process can see.
    pub fn device_count(&self) -> Result<usize, Error> {
        let mut count = 0;
        // SAFETY: the driver writes one int.
        self.check("cuDeviceGetCount", unsafe { (self.device_count)(&mut count) })?;
        Ok(count as usize)
    }

    fn check(&self, call: &'static str, status: Status) -> Result<(), Error> {
        if status == 0 {
            return Ok(());
        }
        let mut message = null();
        // SAFETY: the driver writes null or the address of a static C string.
        let message = unsafe {
            (self.error_string)(status, &mut message);
            text(message)
        };
        Err(Error::Gpu { call, problem: format!("{message} (CUDA error {status})") })
    }
}

/// While it lives, our context is the thread's current one. Then the program gets its own back.
pub(super) struct Current(&'static Cuda);

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: it undoes the push that made `self`, and the driver writes one handle.
        unsafe { (self.0.pop_context)(&mut 0) };
    }
}

/// One GPU with a stream of our own.
pub(super) struct Device {
    cuda: &'static Cuda,
    /// The primary context, which a framework in this process may share, so it is never released.
    context: Context,
    stream: Stream,
    lineage: Lineage,
}

impl Device {
    /// `ordinal` counts among the GPUs that the grant made visible.
    pub fn open(ordinal: usize) -> Result<Self, Error> {
        let cuda = Cuda::load()?;
        let mut device = Self { cuda, context: 0, stream: 0, lineage: Lineage::current() };
        let mut handle = 0;
        // SAFETY: each call writes one handle, which the next takes only if that call succeeded.
        unsafe {
            cuda.check(
                "cuDeviceGet",
                (cuda.device)(&mut handle, ordinal.min(c_int::MAX as usize) as c_int),
            )?;
            cuda.check(
                "cuDevicePrimaryCtxRetain",
                (cuda.retain_context)(&mut device.context, handle),
            )?;
            let _current = device.enter()?;
            cuda.check("cuStreamCreate", (cuda.create_stream)(&mut device.stream, INDEPENDENT))?;
        }
        Ok(device)
    }

    /// The calls on a stream below need this first.
    #[inline]
    pub fn enter(&self) -> Result<Current, Error> {
        if self.lineage.is_forked() {
            return Err(Error::Forked);
        }
        // SAFETY: the context is retained for the life of the process.
        self.cuda.check("cuCtxPushCurrent", unsafe { (self.cuda.push_context)(self.context) })?;
        Ok(Current(self.cuda))
    }

    pub fn is_idle(&self, stream: Stream) -> Result<bool, Error> {
        // SAFETY: the stream is ours, or a tensor vouches that it lives.
        match unsafe { (self.cuda.query_stream)(stream) } {
            NOT_READY => Ok(false),
            status => self.cuda.check("cuStreamQuery", status).map(|()| true),
        }
    }

    pub fn synchronize(&self, stream: Stream) -> Result<(), Error> {
        // SAFETY: the stream is ours, or a tensor vouches that it lives.
        self.cuda.check("cuStreamSynchronize", unsafe { (self.cuda.synchronize_stream)(stream) })
    }

    /// Waits for every stream, so it needs none of them to be still alive.
    pub fn synchronize_all(&self) -> Result<(), Error> {
        let _current = self.enter()?;
        // SAFETY: it takes nothing but the current context.
        self.cuda.check("cuCtxSynchronize", unsafe { (self.cuda.synchronize_context)() })
    }

    /// Queues a copy between two stretches of this GPU's memory.
    pub fn copy(
        &self,
        to: DevicePointer,
        from: DevicePointer,
        bytes: usize,
        stream: Stream,
    ) -> Result<(), Error> {
        // SAFETY: the one caller passes parts of a checked tensor and of its own spare memory.
        self.cuda.check("cuMemcpyDtoDAsync", unsafe { (self.cuda.copy)(to, from, bytes, stream) })
    }

    /// Lends `work` memory that lasts until `stream` has done what it queues.
    pub fn with_spare(
        &self,
        bytes: usize,
        stream: Stream,
        work: impl FnOnce(DevicePointer) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut spare = 0;
        // SAFETY: the driver writes one address, and a tensor vouches for the stream.
        self.cuda.check("cuMemAllocAsync", unsafe {
            (self.cuda.allocate_on_stream)(&mut spare, bytes, stream)
        })?;
        let outcome = work(spare);
        // SAFETY: it was allocated above, and is freed after all that uses it on the stream.
        outcome.and(
            self.cuda.check("cuMemFreeAsync", unsafe { (self.cuda.free_on_stream)(spare, stream) }),
        )
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        let Some(Ok(_current)) = (self.stream != 0).then(|| self.enter()) else { return };
        // SAFETY: the stream is ours and is not used again.
        unsafe { (self.cuda.destroy_stream)(self.stream) };
    }
}

/// Memory of our own on a GPU, worked on through that device's stream.
pub(crate) struct GpuMemory {
    device: Arc<Device>,
    address: DevicePointer,
    bytes: usize,
    deadline: Deadline,
}

impl GpuMemory {
    pub(super) fn new(
        device: &Arc<Device>,
        bytes: usize,
        deadline: Deadline,
    ) -> Result<Self, Error> {
        let (_current, mut address) = (device.enter()?, 0);
        // SAFETY: the driver writes one address. It refuses a size of 0.
        let status = unsafe { (device.cuda.allocate)(&mut address, bytes.max(1)) };
        device.cuda.check("cuMemAlloc", status)?;
        Ok(Self { device: Arc::clone(device), address, bytes, deadline })
    }

    pub fn span(&self) -> GpuSpan {
        GpuSpan { address: self.address, stream: self.device.stream }
    }

    pub fn upload(&mut self, data: &[u8]) -> Result<(), Error> {
        // SAFETY: both sides hold that many bytes, and `copy` waits until they have moved.
        self.copy("cuMemcpyHtoDAsync", data.len(), |cuda, stream| unsafe {
            (cuda.upload)(self.address, data.as_ptr().cast(), data.len(), stream)
        })
    }

    pub fn download(&self, data: &mut [u8]) -> Result<(), Error> {
        // SAFETY: both sides hold that many bytes, and `copy` waits until they have moved.
        self.copy("cuMemcpyDtoHAsync", data.len(), |cuda, stream| unsafe {
            (cuda.download)(data.as_mut_ptr().cast(), self.address, data.len(), stream)
        })
    }

    fn copy(
        &self,
        call: &'static str,
        bytes: usize,
        start: impl FnOnce(&Cuda, Stream) -> Status,
    ) -> Result<(), Error> {
        assert_eq!(bytes, self.bytes);
        let (Device { cuda, stream, .. }, _current) = (&*self.device, self.device.enter()?);
        if bytes > 0 {
            cuda.check(call, start(cuda, *stream))?;
        }
        self.device.synchronize(*stream)
    }
}

impl Drop for GpuMemory {
    fn drop(&mut self) {
        let Ok(_current) = self.device.enter() else { return };
        let _ = self.deadline.keep(|| self.device.synchronize(self.device.stream));
        // SAFETY: it is ours, and nothing is queued on it any more.
        unsafe { (self.device.cuda.free)(self.address) };
    }
}
