//! What a benchmark asks of Linux for its own process: a CPU to itself, and its peak memory.

use std::fs;

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

/// Keeps this thread, and those that it starts, on one CPU, if each of `ranks` can have its own.
pub fn pin_to_cpu(rank: usize, ranks: usize) {
    let this_thread = Pid::from_raw(0);
    let allowed = sched_getaffinity(this_thread).unwrap_or_default();
    let cpus: Vec<usize> =
        (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true)).collect();
    if ranks > cpus.len() {
        return;
    }
    let Some(&cpu) = cpus.get(rank) else { return };
    let mut own = CpuSet::new();
    if own.set(cpu).is_ok() {
        // Unpinned, the figures are only noisier.
        let _ = sched_setaffinity(this_thread, &own);
    }
}

/// Lowers the recorded peak of resident memory to its present size, and returns that in bytes.
pub(super) fn reset_peak_memory() -> Option<usize> {
    fs::write("/proc/self/clear_refs", "5").ok()?;
    peak_memory()
}

/// The peak of resident memory, in bytes.
pub(super) fn peak_memory() -> Option<usize> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let value = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    let kibibytes: usize = value.strip_suffix("kB")?.trim().parse().ok()?;
    Some(kibibytes << 10)
}
