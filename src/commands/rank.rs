use serde::{Deserialize, Serialize};
use tightknit_agent::RankReport;
use tightknit_collectives::{Clique, JoinOptions};

use crate::failure::Failure;
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// Then verify every operation, with every type, operator and root
    #[arg(long)]
    sweep: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Report {
    #[serde(flatten)]
    pub allreduce: RankReport,
    /// How many cases the sweep had.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub swept: Option<usize>,
}

pub fn run(args: Args) -> Result<(), Failure> {
    output::start_logging("warn");
    let options = JoinOptions::from_env().map_err(Failure::bad_input)?;
    let mut clique = Clique::join(&options).map_err(Failure::failed)?;
    let mut allreduce = tightknit_agent::verify_allreduce(&mut clique).map_err(Failure::failed)?;
    let sweep = args
        .sweep
        .then(|| tightknit_agent::sweep(&mut clique))
        .transpose()
        .map_err(Failure::failed)?;
    let (swept, wrong) = sweep.unzip();
    let fault = match wrong.as_deref() {
        _ if !allreduce.verified => Some("sum".into()),
        Some(all @ [first, ..]) => Some(format!("result in {} cases, first in {first}", all.len())),
        _ => None,
    };
    allreduce.verified = fault.is_none();
    output::json(&Report { allreduce, swept })?;
    fault.map_or(Ok(()), |fault| {
        Err(Failure::failed(format!("rank {} got a wrong {fault}", clique.rank())))
    })
}
