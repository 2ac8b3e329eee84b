//! The `tightknit` command: arguments in, results on standard output, logs on standard error.

mod commands;
mod failure;
mod input;
mod output;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use commands::{bench, demo, doctor, health, place, rank, run, selftest, serve, topo};

/// A topology-aware GPU scheduler: the cheapest set of GPUs for each job, and a clique on it.
#[derive(Parser)]
#[command(
    version,
    after_help = "Exit codes: 0 done, 1 no fit or a failed check, 2 bad input or usage."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show the whole way of a request, from a topology to a verified allreduce
    Demo(demo::Args),
    /// Print or draw a machine's GPUs, links and weights
    Topo(topo::Args),
    /// Choose the best GPUs for a job, and say why
    Place(place::Args),
    /// Say what is wrong with a machine, and how to fix it
    Doctor(doctor::Args),
    /// Watch this machine's GPUs, and print a line of JSON for each change of health
    Health(health::Args),
    /// Run the service
    Serve(serve::Args),
    /// Allocate GPUs of this machine, and run a command once for each
    Run(run::Args),
    /// Time a collective operation, and verify its result
    Bench(bench::Args),
    /// Join the clique that the environment names, and verify an allreduce
    Rank(rank::Args),
    /// Check NVML and NCCL on this machine's real GPUs
    Selftest,
    /// Clear away the job of a `run` that was killed
    #[command(hide = true)]
    Guard,
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Demo(args) => demo::run(args),
        Command::Topo(args) => topo::run(args),
        Command::Place(args) => place::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::Health(args) => health::run(args),
        Command::Serve(args) => serve::run(args),
        Command::Run(args) => run::run(args),
        Command::Bench(args) => bench::run(args),
        Command::Rank(args) => rank::run(args),
        Command::Guard => tightknit_agent::guard().map_err(Into::into),
        Command::Selftest => selftest::run(),
    };
    outcome.map_or_else(failure::Failure::report, |()| ExitCode::SUCCESS)
}
