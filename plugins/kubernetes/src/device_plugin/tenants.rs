//! Tells the service which pods have which GPUs. The kubelet's word is the only source.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tightknit_agent::shared::Reporter;
use tightknit_client::Owner;
use tightknit_scheduler::GpuSet;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use crate::devices::Watched;
use crate::{Error, Kubelet};

const POLL_TIME: Duration = Duration::from_secs(1);
/// The kubelet records an assignment only after our answer.
const RECORD_TIME: Duration = Duration::from_millis(100);
/// A kubelet that has just started answers before it knows all its pods.
const SETTLE_TIME: Duration = Duration::from_secs(5);

type Tenants = BTreeMap<String, GpuSet>;

pub async fn follow(
    kubelet: &Kubelet,
    devices: Watched,
    allocated: &Notify,
    mut reporter: Reporter,
) -> Result<Infallible, Error> {
    let (mut known, mut last_failure) = (None::<Tenants>, None::<Instant>);
    reporter.report.owner = Owner::Kubelet;
    loop {
        let devices = Arc::clone(&devices.borrow());
        match kubelet.assignments().await {
            Ok(assignments) => {
                let mut listed = Tenants::new();
                for assignment in assignments {
                    *listed.entry(assignment.pod).or_default() |= devices.set(&assignment.ids);
                }
                listed.retain(|_, gpus| !gpus.is_empty());
                let is_settled = last_failure.is_none_or(|time| time.elapsed() > SETTLE_TIME);
                known =
                    Some(with_unlisted(listed, known.filter(|_| !is_settled).unwrap_or_default()));
            }
            Err(error) => {
                if last_failure
                    .replace(Instant::now())
                    .is_none_or(|time| time.elapsed() > SETTLE_TIME)
                {
                    tracing::warn!("{error}");
                }
            }
        }
        if let Some(tenants) = &known {
            reporter.report.tenants =
                tenants.iter().map(|(pod, gpus)| (pod.clone(), gpus.iter().collect())).collect();
            reporter.report.faults.clone_from(&devices.faults);
            let tell = tokio::task::spawn_blocking(move || {
                // Pods get their GPUs whatever the service says.
                let _ = reporter
                    .tell(&devices.topology)
                    .inspect_err(|error| tracing::error!("{error}"));
                reporter
            });
            reporter = tell.await.map_err(|error| Error::Failed(error.to_string()))?;
        }
        if timeout(POLL_TIME, allocated.notified()).await.is_ok() {
            sleep(RECORD_TIME).await;
        }
    }
}

/// Keeps the earlier tenants whose GPUs nobody else has now.
fn with_unlisted(mut listed: Tenants, earlier: Tenants) -> Tenants {
    let taken = listed.values().fold(GpuSet::EMPTY, |all, &gpus| all | gpus);
    for (pod, gpus) in earlier.into_iter().filter(|&(_, gpus)| (gpus & taken).is_empty()) {
        listed.entry(pod).or_insert(gpus);
    }
    listed
}

#[test]
fn a_starting_kubelet_frees_only_what_it_has_given_again() {
    let tenants = |list: &[(&str, &str)]| {
        Tenants::from_iter(list.iter().map(|(pod, gpus)| (pod.to_string(), gpus.parse().unwrap())))
    };
    let merged = with_unlisted(
        tenants(&[("a/new", "1")]),
        tenants(&[("a/old", "0,1"), ("a/unlisted", "2")]),
    );
    assert_eq!(merged, tenants(&[("a/new", "1"), ("a/unlisted", "2")]));
}
