//! The memory that two ranks share: a ring of slots for each direction. Every access to it is here.
//!
//! A slot starts with a word that holds its `SlotHeader`. A short message follows in the same cache
//! line, so it costs the reader one miss. The memory is an anonymous file, so no crash can leave it
//! behind, and slots that are never used take no memory.
//!
//! Ranks of different releases can share this memory, so its layout is fixed.
#![allow(unsafe_code)]

use std::fs::File;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use memmap2::MmapRaw;
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::Error;

const SLOTS: u64 = 8;
/// A multiple of every element's size, so that none is split between slots.
const SLOT_BYTES: usize = 32 << 10;
const LINE_BYTES: usize = 64;
const SLOT_STRIDE: usize = LINE_BYTES + SLOT_BYTES;
const SIDE_BYTES: usize = size_of::<Side>() + SLOTS as usize * SLOT_STRIDE;

/// An atomic that has two cache lines to itself, since processors fetch them in pairs.
#[repr(C, align(128))]
struct PaddedAtomic(AtomicU64);

/// What one end shows the other, ahead of the slots that it writes.
#[repr(C)]
struct Side {
    slots_read: PaddedAtomic,
    /// The events that this end sleeps for, as the bits that `shm` defines. 0 while it is awake.
    sleeps_for: PaddedAtomic,
}

/// The first word of a slot. Both fields are in one atomic, so one store publishes the slot.
#[derive(Clone, Copy)]
struct SlotHeader {
    /// How many slots the writer had written with this one, modulo 2^32.
    sequence: u32,
    len: u32,
}

impl SlotHeader {
    #[inline]
    fn to_word(self) -> u64 {
        (u64::from(self.sequence) << 32) | u64::from(self.len)
    }

    #[inline]
    fn from_word(word: u64) -> Self {
        Self { sequence: (word >> 32) as u32, len: word as u32 }
    }
}

/// Creates the memory of one link.
pub(crate) fn create_memory() -> Result<File, Error> {
    let action = "create shared memory";
    let file = memfd_create("tightknit", MFdFlags::MFD_CLOEXEC).map_err(Error::host(action))?;
    let file = File::from(file);
    file.set_len(2 * SIDE_BYTES as u64).map_err(Error::host(action))?;
    Ok(file)
}

/// One end's view of the two rings.
pub(super) struct Rings {
    memory: MmapRaw,
    /// Which side of the memory this end writes: 0 or 1.
    own: usize,
    /// The slots that this end has written.
    written: u64,
    /// The peer's slots that this end has read and released.
    read: u64,
    /// The peer's `slots_read` when it was last loaded. This copy saves a miss on most writes.
    known_read_by_peer: u64,
}

impl Rings {
    pub fn map(file: &File, is_initiator: bool) -> Result<Self, Error> {
        let action = "map shared memory";
        let memory = MmapRaw::map_raw(file).map_err(Error::host(action))?;
        if memory.len() != 2 * SIDE_BYTES {
            let problem = "its layout differs; run the same Tightknit version on every rank";
            return Err(Error::host(action)(problem));
        }
        let own = if is_initiator { 1 } else { 0 };
        Ok(Self { memory, own, written: 0, read: 0, known_read_by_peer: 0 })
    }

    pub fn own_sleeps_for(&self) -> &AtomicU64 {
        &self.side(self.own).sleeps_for.0
    }

    pub fn peer_sleeps_for(&self) -> &AtomicU64 {
        &self.side(self.peer()).sleeps_for.0
    }

    #[inline]
    pub fn has_room(&mut self) -> bool {
        if self.written.wrapping_sub(self.known_read_by_peer) >= SLOTS {
            self.known_read_by_peer = self.side(self.peer()).slots_read.0.load(Acquire);
        }
        self.written.wrapping_sub(self.known_read_by_peer) < SLOTS
    }

    /// Fills a slot, if one is free, with `head` and as much of `body` as fits. Returns its length.
    #[inline]
    pub fn write(&mut self, head: &[u8], body: &[u8]) -> usize {
        if !self.has_room() {
            return 0;
        }
        let body = &body[..body.len().min(SLOT_BYTES.strict_sub(head.len()))];
        let slot = self.slot(self.own, self.written);
        let len = head.len() + body.len();
        self.written += 1;
        let header = SlotHeader { sequence: self.written as u32, len: len as u32 };
        // SAFETY: the bytes fit the slot, which the peer has finished with and reads again only
        // after the store to its word, an aligned atomic.
        unsafe {
            let bytes = slot.add(payload_offset(len));
            bytes.copy_from_nonoverlapping(head.as_ptr(), head.len());
            bytes.add(head.len()).copy_from_nonoverlapping(body.as_ptr(), body.len());
            AtomicU64::from_ptr(slot.cast()).store(header.to_word(), Release);
        }
        len
    }

    /// The oldest slot that has not been released; empty if there is none.
    #[inline]
    pub fn oldest(&self) -> &[u8] {
        let slot = self.slot(self.peer(), self.read);
        // SAFETY: a slot starts with an aligned word that both ends use only as an atomic.
        let word = unsafe { AtomicU64::from_ptr(slot.cast()) }.load(Acquire);
        let header = SlotHeader::from_word(word);
        if header.sequence != (self.read + 1) as u32 {
            return &[];
        }
        let len = (header.len as usize).min(SLOT_BYTES);
        // SAFETY: the bytes lie in the slot, which the peer leaves alone until `release`, and that
        // cannot be called while the slice lives.
        unsafe { std::slice::from_raw_parts(slot.add(payload_offset(len)), len) }
    }

    /// Hands the oldest slot back to the peer.
    #[inline]
    pub fn release(&mut self) {
        self.read += 1;
        self.side(self.own).slots_read.0.store(self.read, Release);
    }

    /// The side of the memory that the peer writes.
    #[inline]
    fn peer(&self) -> usize {
        1 - self.own
    }

    fn side(&self, end: usize) -> &Side {
        // SAFETY: `end` is 0 or 1, so this is an aligned `Side` in the mapping, all of atomics.
        unsafe { &*self.memory.as_ptr().add(end * SIDE_BYTES).cast() }
    }

    fn slot(&self, end: usize, number: u64) -> *mut u8 {
        let offset = end * SIDE_BYTES + size_of::<Side>() + (number % SLOTS) as usize * SLOT_STRIDE;
        self.memory.as_mut_ptr().wrapping_add(offset)
    }
}

const _: () = assert!(SIDE_BYTES.is_multiple_of(align_of::<Side>()));

/// Where a slot's bytes start: beside the header if they fit its cache line, else on the next line.
fn payload_offset(len: usize) -> usize {
    if size_of::<u64>() + len <= LINE_BYTES { size_of::<u64>() } else { LINE_BYTES }
}
