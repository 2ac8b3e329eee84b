//! The sockets of a clique, which can pass files and are closed in forked children.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::ops::Deref;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};

use super::fork::{self, ForkDetector};

/// The most descriptors that Linux passes in one message (`SCM_MAX_FD`).
const MAX_PASSED_FILES: usize = 253;

/// A Unix or TCP socket that forked children do not inherit.
pub(crate) struct Socket {
    /// `None` only while the socket is dropped.
    inner: Option<socket2::Socket>,
    fork_detector: ForkDetector,
}

impl From<socket2::Socket> for Socket {
    fn from(socket: socket2::Socket) -> Self {
        let fork_detector = ForkDetector::new();
        fork::close_on_fork(socket.as_raw_fd());
        Self { inner: Some(socket), fork_detector }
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
        if self.fork_detector.is_forked() {
            // The fork closed the descriptor, and its number may be another file's by now.
            std::mem::forget(self.inner.take());
        } else {
            fork::keep_on_fork(self.as_raw_fd());
        }
    }
}

impl Socket {
    /// Sends a first part of `bytes`. Over a Unix socket, a `file` can go with it.
    pub fn send_with_file(&self, bytes: &[u8], file: Option<&File>) -> io::Result<usize> {
        let descriptors = Vec::from_iter(file.map(File::as_raw_fd));
        let rights = file.map(|_| ControlMessage::ScmRights(&descriptors));
        let bytes = [IoSlice::new(bytes)];
        let flags = MsgFlags::MSG_NOSIGNAL;
        Ok(sendmsg::<()>(self.as_raw_fd(), &bytes, rights.as_slice(), flags, None)?)
    }

    /// Receives some bytes, and the file that came with them.
    #[allow(unsafe_code)]
    pub fn receive_with_file(&self, into: &mut [u8]) -> io::Result<(usize, Option<File>)> {
        let mut into = [IoSliceMut::new(into)];
        // There is room for all descriptors that can come, so that each gets an owner to close it.
        let mut space = nix::cmsg_space!([RawFd; MAX_PASSED_FILES]);
        let flags = MsgFlags::MSG_CMSG_CLOEXEC;
        let message = recvmsg::<()>(self.as_raw_fd(), &mut into, Some(&mut space), flags)?;
        let mut last_file = None;
        for control_message in message.cmsgs()? {
            let ControlMessageOwned::ScmRights(descriptors) = control_message else { continue };
            for descriptor in descriptors {
                // SAFETY: the kernel has just made this descriptor, so nothing else owns it.
                last_file = Some(unsafe { File::from_raw_fd(descriptor) });
            }
        }
        Ok((message.bytes, last_file))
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
