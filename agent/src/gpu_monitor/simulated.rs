//! Snapshots of simulated GPUs, from the file of `--simulated-state`.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use tightknit_client::shared::read_credentials;
use tightknit_topology::shared::{SizeLimits, document};

use super::snapshot::GpuSnapshot;

const LIMITS: SizeLimits = SizeLimits::values(10_000);

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct SimulatedState {
    faulty: Vec<usize>,
    busy: Vec<usize>,
    /// By UUID.
    faulty_instances: Vec<String>,
    busy_instances: Vec<String>,
    /// In per cent, by index. The other GPUs cannot be measured.
    utilization: BTreeMap<usize, u8>,
}

/// Updates `snapshot` from the state file. A file that cannot be read makes every GPU faulty.
pub(super) fn refresh(state_file: Option<&Path>, snapshot: &mut GpuSnapshot) {
    match read_state(state_file) {
        Ok(state) => {
            snapshot.faults = with_reason(state.faulty);
            snapshot.busy = state.busy;
            snapshot.mig_faults = with_reason(state.faulty_instances);
            snapshot.mig_busy = state.busy_instances;
            snapshot.utilization = state.utilization;
        }
        Err(problem) => {
            snapshot.mark_all_faulty(&problem);
            snapshot.utilization.clear();
        }
    }
}

fn with_reason<T: Ord>(faulty: Vec<T>) -> BTreeMap<T, String> {
    faulty.into_iter().map(|device| (device, "a simulated fault".into())).collect()
}

/// A missing or empty file says that all GPUs are healthy and idle.
fn read_state(state_file: Option<&Path>) -> Result<SimulatedState, String> {
    let Some(path) = state_file.filter(|path| path.exists()) else {
        return Ok(SimulatedState::default());
    };
    // The reader of credentials suits any small file: it limits the size.
    let content = read_credentials(path).map_err(|error| error.to_string())?;
    let state: Option<SimulatedState> =
        document(&content, &LIMITS).map_err(|error| format!("--simulated-state: {error}"))?;
    let state = state.unwrap_or_default();
    if state.utilization.values().any(|&percent| percent > 100) {
        return Err("--simulated-state: a utilization is at most 100".into());
    }
    Ok(state)
}
