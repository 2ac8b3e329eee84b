use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::ops::Deref;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};

use super::fork::{self, Lineage};

/// A Unix or TCP socket that forked children do not inherit.
pub(crate) struct Socket {
    inner: Option<socket2::Socket>,
    lineage: Lineage,
}

impl From<socket2::Socket> for Socket {
    fn from(socket: socket2::Socket) -> Self {
        let lineage = Lineage::current();
        fork::guard(socket.as_raw_fd());
        Self { inner: Some(socket), lineage }
    }
}

impl Deref for Socket {
    type Target = socket2::Socket;

    fn deref(&self) -> &Self::Target {
        self.inner.as_ref().expect("only dropping takes it")
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if self.lineage.is_forked() {
            std::mem::forget(self.inner.take());
        } else {
            fork::unguard(self.as_raw_fd());
        }
    }
}

impl Socket {
    /// Sends a first part of `bytes`. Over a Unix socket, a `file` can go with it.
    pub fn send_with(&self, bytes: &[u8], file: Option<&File>) -> io::Result<usize> {
        let descriptors = Vec::from_iter(file.map(File::as_raw_fd));
        let rights = file.map(|_| ControlMessage::ScmRights(&descriptors));
        let (bytes, flags) = ([IoSlice::new(bytes)], MsgFlags::MSG_NOSIGNAL);
        Ok(sendmsg::<()>(self.as_raw_fd(), &bytes, rights.as_slice(), flags, None)?)
    }

    /// Receives some bytes, and the file that came with them.
    #[allow(unsafe_code)]
    pub fn receive_with(&self, into: &mut [u8]) -> io::Result<(usize, Option<File>)> {
        // Room for as many as the kernel passes at once, so that none can arrive unowned.
        let (mut into, mut space) = ([IoSliceMut::new(into)], nix::cmsg_space!([RawFd; 253]));
        let flags = MsgFlags::MSG_CMSG_CLOEXEC;
        let message = recvmsg::<()>(self.as_raw_fd(), &mut into, Some(&mut space), flags)?;
        let descriptors = message.cmsgs()?.flat_map(|control| match control {
            ControlMessageOwned::ScmRights(descriptors) => descriptors,
            _ => Vec::new(),
        });
        // SAFETY: the kernel has just made these descriptors for this process, so nothing else owns them.
        let mut files: Vec<_> = descriptors.map(|fd| unsafe { File::from_raw_fd(fd) }).collect();
        Ok((message.bytes, files.pop()))
    }
}

/// Raises the soft limit on open files to `count`, as far as the hard limit lets it.
pub(crate) fn allow_open_files(count: u64) {
    if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE)
        && soft < count
    {
        // If this fails, the first socket too many gives the error.
        let _ = setrlimit(Resource::RLIMIT_NOFILE, count.min(hard), hard);
    }
}
