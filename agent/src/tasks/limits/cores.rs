//! Chooses the cores of a task.

use std::collections::BTreeMap;
use std::io;

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

/// The cores on which a task runs, and how much of their time it may use.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(in crate::tasks) struct CoreShare {
    pub cores: Vec<usize>,
    /// In thousandths of a core.
    pub thousandths: u64,
}

impl CoreShare {
    /// Keeps this process, and all that it starts, to these cores unless they ask for others.
    pub fn pin(&self) -> io::Result<()> {
        let mut set = CpuSet::new();
        for &core in &self.cores {
            set.set(core)?;
        }
        Ok(sched_setaffinity(Pid::from_raw(0), &set)?)
    }
}

/// The cores that this process may use.
pub(crate) fn allowed_cores() -> Vec<usize> {
    let allowed = sched_getaffinity(Pid::from_raw(0)).unwrap_or_default();
    (0..CpuSet::count()).filter(|&core| allowed.is_set(core) == Ok(true)).collect()
}

/// Takes the cores that `others` use least, and of those the ones near the task's GPUs. Sharing a
/// core costs a task more than a far one does.
pub(in crate::tasks) fn choose_cores<'a>(
    thousandths: u64,
    mut allowed: Vec<usize>,
    is_near: impl Fn(usize) -> bool,
    others: impl Iterator<Item = &'a CoreShare>,
) -> CoreShare {
    let mut loads: BTreeMap<usize, u64> = BTreeMap::new();
    for other in others {
        for &core in &other.cores {
            *loads.entry(core).or_default() += other.thousandths / other.cores.len() as u64;
        }
    }
    allowed.sort_by_key(|&core| (loads.get(&core).copied().unwrap_or(0), !is_near(core), core));
    allowed.truncate(thousandths.div_ceil(1000) as usize);
    allowed.sort_unstable();
    CoreShare { cores: allowed, thousandths }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_task_gets_idle_cores_near_its_gpus_and_else_far_ones() {
        let mut shares = Vec::new();
        for thousandths in [2500, 2000, 9000] {
            let share =
                choose_cores(thousandths, (0..8).collect(), |core| core >= 4, shares.iter());
            shares.push(share);
        }
        let cores = Vec::from_iter(shares.into_iter().map(|share| share.cores));
        assert_eq!(cores, [vec![4, 5, 6], vec![0, 7], (0..8).collect()]);
    }
}
