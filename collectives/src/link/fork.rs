//! Closes a clique's sockets in every forked child.
//!
//! Data loaders fork without `exec`. A child that kept the sockets would hide its rank's death.
#![allow(unsafe_code)]

use std::os::fd::RawFd;
use std::sync::Once;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use nix::libc;

/// A bit for each descriptor up to the kernel's usual ceiling. A fork handler may take no lock.
static GUARDED: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
static WORDS_IN_USE: AtomicUsize = AtomicUsize::new(0);
static FORKS: AtomicU64 = AtomicU64::new(0);

/// Tells the process that made something from its forked children.
#[derive(Clone, Copy)]
pub(crate) struct Lineage(u64);

impl Lineage {
    pub fn current() -> Self {
        static HANDLER: Once = Once::new();
        // SAFETY: the handler uses only atomics and `close`, which are safe after a fork.
        HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        Self(FORKS.load(Relaxed))
    }

    #[inline]
    pub fn is_forked(self) -> bool {
        FORKS.load(Relaxed) != self.0
    }
}

/// The owner of `descriptor` must neither use nor close it once its lineage is forked.
pub(super) fn guard(descriptor: RawFd) {
    let (word, bit) = (descriptor as usize / 64, 1 << (descriptor % 64));
    if let Some(guarded) = GUARDED.get(word) {
        WORDS_IN_USE.fetch_max(word + 1, SeqCst);
        guarded.fetch_or(bit, SeqCst);
    }
}

pub(super) fn unguard(descriptor: RawFd) {
    if let Some(guarded) = GUARDED.get(descriptor as usize / 64) {
        guarded.fetch_and(!(1 << (descriptor % 64)), SeqCst);
    }
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, SeqCst);
    for (word, guarded) in GUARDED[..WORDS_IN_USE.load(SeqCst)].iter().enumerate() {
        let bits = guarded.swap(0, SeqCst);
        for bit in (0..64).filter(|bit| bits >> bit & 1 == 1) {
            // SAFETY: its owner sees that it is forked, and never touches the descriptor again.
            unsafe { libc::close((word * 64 + bit) as RawFd) };
        }
    }
}
