//! A copy within a rank's own memory, as a yardstick for the transports.

use std::hint::black_box;

use tightknit_collectives::{Clique, Error};

use crate::verify::PreparedOperation;

const PAGE_BYTES: usize = 4096;

pub(super) struct Memcpy {
    /// The source and then the target. Both start at the same offset within a page, since some
    /// processors copy far more slowly if the offsets are only nearly the same.
    memory: Vec<u8>,
    bytes: usize,
}

impl Memcpy {
    pub fn new(bytes: usize) -> Self {
        Self { memory: vec![1; 2 * bytes.next_multiple_of(PAGE_BYTES)], bytes }
    }

    fn source_and_target(&mut self) -> (&mut [u8], &mut [u8]) {
        let (source, target) = self.memory.split_at_mut(self.bytes.next_multiple_of(PAGE_BYTES));
        (&mut source[..self.bytes], &mut target[..self.bytes])
    }
}

impl PreparedOperation for Memcpy {
    fn run(&mut self, _: &mut Clique) -> Result<(), Error> {
        let (source, target) = black_box(self.source_and_target());
        target.copy_from_slice(source);
        Ok(())
    }

    fn verify(&mut self, clique: &mut Clique) -> Result<bool, Error> {
        let (_, target) = self.source_and_target();
        target.fill(2);
        self.run(clique)?;
        let (source, target) = self.source_and_target();
        Ok(source == target)
    }
}
