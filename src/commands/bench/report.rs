use serde::{Deserialize, Serialize};
use tightknit_agent::bench::{Measurement, Operation, Plan};
use tightknit_collectives::{Clique, Collective};

use super::args::Args;
use crate::failure::Failure;
use crate::output::{self, Format, counted, line};

#[derive(Serialize, Deserialize)]
pub struct Report {
    pub operation: String,
    pub ranks: usize,
    pub transport: String,
    #[serde(rename = "type")]
    pub data_type: Option<String>,
    pub op: Option<String>,
    pub in_place: bool,
    pub sources: Option<usize>,
    pub targets: Option<usize>,
    pub results: Vec<Measurement>,
}

impl Report {
    pub fn new(args: &Args, plan: &Plan, clique: &Clique, results: Vec<Measurement>) -> Self {
        use Collective::{Allreduce, Reduce, ReduceScatter};
        let tensors = Some(plan.data_type.to_string());
        let (data_type, op, tasks) = match plan.operation {
            Operation::Collective(Allreduce(op) | Reduce(op, _) | ReduceScatter(op)) => {
                (tensors, Some(op.to_string()), None)
            }
            Operation::Collective(_) | Operation::SendReceive => (tensors, None, None),
            Operation::Batch(sources, targets) => {
                (Some("i32".into()), Some("sum".into()), Some((sources, targets)))
            }
            _ => (None, None, None),
        };
        // Objects and batches stay on the host even beside NCCL.
        let is_tensor = matches!(plan.operation, Operation::Collective(_) | Operation::SendReceive);
        let on_host = clique
            .transport_to(clique.size() - 1)
            .filter(|_| !is_tensor && clique.nccl_id().is_some());
        let (sources, targets) = tasks.unzip();
        Self {
            operation: args.label(),
            ranks: clique.size(),
            transport: on_host.unwrap_or(clique.transport()).to_string(),
            data_type,
            op,
            in_place: plan.in_place,
            sources,
            targets,
            results,
        }
    }

    pub fn check(&self) -> Result<(), Failure> {
        let wrong = self.results.iter().find(|result| !result.verified);
        wrong.map_or(Ok(()), |result| {
            Err(Failure::failed(format!("the result for {} bytes is wrong", result.bytes)))
        })
    }

    pub fn print(&self, format: Format) -> Result<(), Failure> {
        if let Format::Json = format {
            return output::json(self);
        }
        let tasks = self.sources.zip(self.targets).map(|(sources, targets)| {
            format!("{} to {}", counted(sources, "source"), counted(targets, "target"))
        });
        let details = [
            self.data_type.clone(),
            self.op.clone(),
            self.in_place.then(|| "in place".into()),
            tasks,
        ];
        let details =
            String::from_iter(details.into_iter().flatten().map(|detail| format!(", {detail}")));
        line(format!(
            "{} on {} over {}{details}",
            self.operation,
            counted(self.ranks, "rank"),
            self.transport
        ))?;
        let has_bare = self.results.iter().any(|result| result.bare_nccl_us.is_some());
        line(format!(
            "       bytes  iterations   median µs  algbw GB/s  busbw GB/s  verified{}",
            if has_bare { "  × bare NCCL" } else { "" }
        ))?;
        for result in &self.results {
            let Measurement {
                bytes,
                iterations,
                median_us,
                algbw_gb_per_s: algbw,
                busbw_gb_per_s: busbw,
                ..
            } = result;
            let verified = if result.verified { "yes" } else { "NO" };
            let ratio = result
                .bare_nccl_us
                .map(|bare| format!("{:>13.3}", median_us / bare))
                .unwrap_or_default();
            line(format!(
                "{bytes:>12}{iterations:>12}{median_us:>12.2}{algbw:>12.2}{busbw:>12.2}{verified:>10}{ratio}"
            ))?;
        }
        Ok(())
    }
}
