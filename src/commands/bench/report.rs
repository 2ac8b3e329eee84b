//! The result of `tightknit bench`, as JSON and as a table.

use serde::{Deserialize, Serialize};
use tightknit_agent::bench::{Measurement, Operation, Plan};
use tightknit_collectives::{Clique, Collective, Transport};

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
    pub fn new(operation: String, plan: &Plan, clique: &Clique, results: Vec<Measurement>) -> Self {
        use Collective::{Allreduce, Reduce, ReduceScatter};
        let mut report = Self {
            operation,
            ranks: clique.size(),
            transport: transport_used(plan, clique).to_string(),
            data_type: None,
            op: None,
            in_place: plan.in_place,
            sources: None,
            targets: None,
            results,
        };
        if moves_tensors(plan) {
            report.data_type = Some(plan.data_type.to_string());
        }
        match plan.operation {
            Operation::Collective(Allreduce(op) | Reduce(op, _) | ReduceScatter(op)) => {
                report.op = Some(op.to_string());
            }
            Operation::Batch(sources, targets) => {
                report.data_type = Some("i32".into());
                report.op = Some("sum".into());
                report.sources = Some(sources);
                report.targets = Some(targets);
            }
            _ => {}
        }
        report
    }

    /// Fails if the operation gave a wrong result at any size.
    pub fn check_verified(&self) -> Result<(), Failure> {
        match self.results.iter().find(|result| !result.verified) {
            Some(wrong) => {
                Err(Failure::failed(format!("the result for {} bytes is wrong", wrong.bytes)))
            }
            None => Ok(()),
        }
    }

    pub fn print(&self, format: Format) -> Result<(), Failure> {
        match format {
            Format::Json => output::json(self),
            Format::Table => self.print_table(),
        }
    }

    fn print_table(&self) -> Result<(), Failure> {
        line(self.title())?;
        let mut headings =
            "       bytes  iterations   median µs  algbw GB/s  busbw GB/s  verified".to_owned();
        if self.results.iter().any(|result| result.bare_nccl_us.is_some()) {
            headings += "  × bare NCCL";
        }
        line(headings)?;
        for result in &self.results {
            line(row(result))?;
        }
        Ok(())
    }

    /// Such as "allreduce on 2 ranks over shm, f32, sum".
    fn title(&self) -> String {
        let ranks = counted(self.ranks, "rank");
        let mut parts = vec![format!("{} on {ranks} over {}", self.operation, self.transport)];
        parts.extend(self.data_type.clone());
        parts.extend(self.op.clone());
        if self.in_place {
            parts.push("in place".into());
        }
        if let (Some(sources), Some(targets)) = (self.sources, self.targets) {
            parts.push(format!("{} to {}", counted(sources, "source"), counted(targets, "target")));
        }
        parts.join(", ")
    }
}

fn moves_tensors(plan: &Plan) -> bool {
    matches!(plan.operation, Operation::Collective(_) | Operation::SendReceive)
}

/// The clique's transport, except that objects and batches stay on the host even beside NCCL.
fn transport_used(plan: &Plan, clique: &Clique) -> Transport {
    if clique.nccl_id().is_some()
        && !moves_tensors(plan)
        && let Some(host_transport) = clique.transport_to(clique.size() - 1)
    {
        return host_transport;
    }
    clique.transport()
}

fn row(result: &Measurement) -> String {
    let mut row = format!(
        "{:>12}{:>12}{:>12.2}{:>12.2}{:>12.2}{:>10}",
        result.bytes,
        result.iterations,
        result.median_us,
        result.algbw_gb_per_s,
        result.busbw_gb_per_s,
        if result.verified { "yes" } else { "NO" }
    );
    if let Some(bare_us) = result.bare_nccl_us {
        row += &format!("{:>13.3}", result.median_us / bare_us);
    }
    row
}
