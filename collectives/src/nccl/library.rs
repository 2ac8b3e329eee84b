//! The NCCL calls that we use, as `nccl.h` declares them.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use super::cuda::{DevicePointer, Stream};
use super::locate::{self, FILE_NAME, PATH_VARIABLE};
use super::{function, load_forever, text};
use crate::Error;

pub(super) type Status = c_int;
pub(super) type Comm = *mut c_void;
/// Input, output, count, type, and an operator or a root.
type Exchange =
    unsafe extern "C" fn(DevicePointer, DevicePointer, usize, c_int, c_int, Comm, Stream) -> Status;
/// Data, count, type and peer.
type Transfer = unsafe extern "C" fn(DevicePointer, usize, c_int, c_int, Comm, Stream) -> Status;

pub(super) const SUCCESS: Status = 0;
pub(super) const IN_PROGRESS: Status = 7;
/// 2.14.0, the first version that can start without blocking.
const OLDEST_VERSION: c_int = 21400;

/// What lets the ranks of one generation find each other in NCCL. Treat it as a secret.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct NcclId([u8; 128]);

impl NcclId {
    /// The bytes of NCCL's `ncclUniqueId`.
    pub fn as_bytes(&self) -> &[u8; 128] {
        &self.0
    }

    pub(crate) fn from_hex(text: &str) -> Option<Self> {
        hex::decode(text).ok()?.try_into().ok().map(Self)
    }
}

impl fmt::Debug for NcclId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("NcclId(..)")
    }
}

/// `ncclConfig_t` as of 2.14. Later versions go by `size` and `version` and default the rest.
#[repr(C)]
pub(super) struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    /// Padding in 2.14, and a field in later versions, to which this value means "not set".
    unset: c_int,
}

impl Config {
    pub fn new(blocking: bool) -> Self {
        Self {
            size: size_of::<Self>(),
            magic: 0xCAFE_BEEF,
            version: OLDEST_VERSION as c_uint,
            blocking: blocking.into(),
            unset: c_int::MIN,
        }
    }
}

/// The NCCL library of this process.
#[derive(Debug)]
pub struct Nccl {
    path: PathBuf,
    version: c_int,
    get_unique_id: unsafe extern "C" fn(*mut NcclId) -> Status,
    error_string: unsafe extern "C" fn(Status) -> *const c_char,
    last_error: unsafe extern "C" fn(Comm) -> *const c_char,
    pub(super) init_rank:
        unsafe extern "C" fn(*mut Comm, c_int, NcclId, c_int, *mut Config) -> Status,
    pub(super) async_error: unsafe extern "C" fn(Comm, *mut Status) -> Status,
    pub(super) split:
        Option<unsafe extern "C" fn(Comm, c_int, c_int, *mut Comm, *mut Config) -> Status>,
    pub(super) revoke: Option<unsafe extern "C" fn(Comm, c_int) -> Status>,
    pub(super) all_reduce: Exchange,
    pub(super) reduce: unsafe extern "C" fn(
        DevicePointer,
        DevicePointer,
        usize,
        c_int,
        c_int,
        c_int,
        Comm,
        Stream,
    ) -> Status,
    pub(super) broadcast: Exchange,
    pub(super) all_gather:
        unsafe extern "C" fn(DevicePointer, DevicePointer, usize, c_int, Comm, Stream) -> Status,
    pub(super) reduce_scatter: Exchange,
    pub(super) send: Transfer,
    pub(super) receive: Transfer,
    pub(super) group_start: unsafe extern "C" fn() -> Status,
    pub(super) group_end: unsafe extern "C" fn() -> Status,
    pub(super) abort: unsafe extern "C" fn(Comm) -> Status,
}

impl Nccl {
    /// Loads `libnccl.so.2`, once: from `TIGHTKNIT_NCCL_LIBRARY` if that is set, or else from the
    /// system's library path or an installed `nvidia-nccl` wheel. It needs no GPU.
    pub fn load() -> Result<&'static Self, Error> {
        static LOADED: OnceLock<Result<Nccl, Error>> = OnceLock::new();
        let search = || {
            let mut faults = Vec::new();
            let found = locate::candidates()
                .find_map(|path| Self::open(&path).map_err(|fault| faults.push(fault)).ok());
            found.ok_or_else(|| Error::Library {
                library: "NCCL",
                problem: format!(
                    "{}; run `pip install nvidia-nccl-cu12` (or -cu13), or set {PATH_VARIABLE} to a {FILE_NAME}",
                    faults.join("; ")
                ),
            })
        };
        LOADED.get_or_init(search).as_ref().map_err(Clone::clone)
    }

    fn open(path: &Path) -> Result<Self, String> {
        let library = load_forever(path)?;
        let bind = || {
            let mut version = 0;
            // SAFETY: the signatures are those of `nccl.h`, and the library is never unloaded.
            unsafe {
                function::<unsafe extern "C" fn(*mut c_int) -> Status>(library, "ncclGetVersion")?(
                    &mut version,
                );
                if version < OLDEST_VERSION {
                    return Err("it is older than NCCL 2.14".to_owned());
                }
                Ok(Self {
                    path: path.into(),
                    version,
                    get_unique_id: function(library, "ncclGetUniqueId")?,
                    error_string: function(library, "ncclGetErrorString")?,
                    last_error: function(library, "ncclGetLastError")?,
                    init_rank: function(library, "ncclCommInitRankConfig")?,
                    async_error: function(library, "ncclCommGetAsyncError")?,
                    split: function(library, "ncclCommSplit").ok(),
                    revoke: function(library, "ncclCommRevoke").ok(),
                    all_reduce: function(library, "ncclAllReduce")?,
                    reduce: function(library, "ncclReduce")?,
                    broadcast: function(library, "ncclBroadcast")?,
                    all_gather: function(library, "ncclAllGather")?,
                    reduce_scatter: function(library, "ncclReduceScatter")?,
                    send: function(library, "ncclSend")?,
                    receive: function(library, "ncclRecv")?,
                    group_start: function(library, "ncclGroupStart")?,
                    group_end: function(library, "ncclGroupEnd")?,
                    abort: function(library, "ncclCommAbort")?,
                })
            }
        };
        bind().map_err(|fault| format!("{}: {fault}", path.display()))
    }

    /// The name or path that it was loaded by.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Its version, such as `2.30.7`.
    pub fn version(&self) -> String {
        format!("{}.{}.{}", self.version / 10_000, self.version / 100 % 100, self.version % 100)
    }

    /// Makes an id. Each keeps a thread and a socket in this process until its ranks have used it.
    pub fn unique_id(&self) -> Result<NcclId, Error> {
        let mut id = NcclId([0; 128]);
        // SAFETY: NCCL writes the 128 bytes of one id.
        self.is_done("ncclGetUniqueId", unsafe { (self.get_unique_id)(&mut id) })?;
        Ok(id)
    }

    /// Whether a call has finished, as opposed to being in progress.
    pub(super) fn is_done(&self, call: &'static str, status: Status) -> Result<bool, Error> {
        if let SUCCESS | IN_PROGRESS = status {
            return Ok(status == SUCCESS);
        }
        // SAFETY: both return static C strings, and NCCL ignores the communicator of the second.
        let (kind, detail) = unsafe {
            (text((self.error_string)(status)), text((self.last_error)(std::ptr::null_mut())))
        };
        Err(Error::Gpu {
            call,
            problem: if detail.is_empty() { kind } else { format!("{kind}: {detail}") },
        })
    }
}
