//! The columns of cores and host memory, which lists of nodes and of jobs share.

use super::table::{Column, ColumnFinder, Row};
use super::values;
use crate::resources::Amounts;

pub(super) struct AmountColumns {
    cpus: Column,
    /// Alibaba's thousandths of a core.
    cpu_milli: Column,
    host_memory_mib: Column,
}

impl AmountColumns {
    pub fn find(finder: &mut ColumnFinder) -> Self {
        Self {
            cpus: finder.find(&["cpus", "cores"]),
            cpu_milli: finder.find(&["cpu_milli"]),
            host_memory_mib: finder.find(&["host_memory_mib", "memory_mib"]),
        }
    }

    pub fn read(&self, row: &Row) -> Result<Amounts, String> {
        let from_cpus = row.optional(self.cpus, values::number)?.and_then(Amounts::millicpus_of);
        let cpu_milli = row.optional(self.cpu_milli, values::count)?.unwrap_or(0);
        let host_memory_mib = row.optional(self.host_memory_mib, values::count)?.unwrap_or(0);
        let amounts = Amounts {
            millicpus: from_cpus.unwrap_or(cpu_milli as u64),
            host_memory_mib: host_memory_mib as u64,
        };
        amounts.check()?;
        Ok(amounts)
    }
}
