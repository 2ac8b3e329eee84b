//! The loop that copies the labels that name each node's domains from Kubernetes to the service.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use tightknit_client::{self as wire, NodeChange};
use tokio::time::sleep;

use super::context::Context;

const ROUND_INTERVAL: Duration = Duration::from_millis(500);

pub async fn run(context: &Context) -> Infallible {
    // The nodes that failed in the last round, so that a lasting failure is logged once.
    let mut failed_before = BTreeSet::new();
    loop {
        let nodes: Vec<String> = context.cache().label_drift.changes.keys().cloned().collect();
        let mut failed = BTreeSet::new();
        for node in nodes {
            let Err(error) = copy_labels(context, &node).await else { continue };
            if !failed_before.contains(&node) {
                tracing::warn!(node, "cannot label the node, so it gets no gang: {error}");
            }
            failed.insert(node);
            if error.is_transient() {
                break;
            }
        }
        failed_before = failed;
        sleep(ROUND_INTERVAL).await;
    }
}

async fn copy_labels(context: &Context, node: &str) -> Result<(), wire::Error> {
    let Some(labels) = context.cache().label_drift.changes.get(node).cloned() else {
        return Ok(());
    };
    let mut change = NodeChange::default();
    change.labels = labels;
    let name = node.to_owned();
    let view = context.call_service(move |service| service.change_node(&name, &change)).await?;
    context.cache().set_service_labels(node, Some(view.labels));
    context.wake_gang_loop.notify_one();
    Ok(())
}
