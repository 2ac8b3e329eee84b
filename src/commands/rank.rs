//! `tightknit rank`: joins a clique as one rank, verifies its operations, and prints a report.

use serde::{Deserialize, Serialize};
use tightknit_agent::RankReport;
use tightknit_collectives::{Clique, JoinOptions};

use crate::failure::Failure;
use crate::{logging, output};

#[derive(clap::Args)]
pub struct Args {
    /// Then verify every operation, with every type, operator and root
    #[arg(long)]
    sweep: bool,
}

/// What a rank prints, and `demo` and `selftest` read.
#[derive(Serialize, Deserialize)]
pub struct Report {
    #[serde(flatten)]
    pub allreduce: RankReport,
    /// How many cases the sweep had.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub swept: Option<usize>,
}

pub fn run(args: Args) -> Result<(), Failure> {
    logging::start_for_warnings();
    let options = JoinOptions::from_env().map_err(Failure::bad_input)?;
    let mut clique = Clique::join(&options).map_err(Failure::failed)?;
    let mut allreduce = tightknit_agent::verify_allreduce(&mut clique).map_err(Failure::failed)?;
    let mut swept = None;
    let mut wrong_cases = Vec::new();
    if args.sweep {
        let sweep = tightknit_agent::verify_all_operations(&mut clique).map_err(Failure::failed)?;
        swept = Some(sweep.cases);
        wrong_cases = sweep.wrong_cases;
    }
    // NCCL logs as it ends. Only the end of a rank's output is kept, so the report comes after.
    drop(clique);

    let rank = allreduce.rank;
    let is_sum_right = allreduce.verified;
    allreduce.verified = is_sum_right && wrong_cases.is_empty();
    output::json(&Report { allreduce, swept })?;
    if !is_sum_right {
        return Err(Failure::failed(format!("rank {rank} got a wrong sum")));
    }
    if let Some(first) = wrong_cases.first() {
        let count = wrong_cases.len();
        let message = format!("rank {rank} got a wrong result in {count} cases, first in {first}");
        return Err(Failure::failed(message));
    }
    Ok(())
}
