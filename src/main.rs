//! The `tightknit` command: arguments in, results on standard output, logs on standard error.

mod commands;
mod failure;
mod input;
mod node;
mod output;
mod service;
mod sets;
mod settings;
mod wishes;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use commands::allocations::{allocate, explain, list, release};
use commands::manual;
use commands::{
    agent, audit, backup, bench, demo, doctor, health, history, kube, nodes, place, queues, rank,
    run, selftest, serve, simulate, token, topo, yarn,
};

use failure::Failure;

/// With glibc's, a third of the service's writer went to finding free memory.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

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
    Health(health::Watch),
    /// Run the service
    Serve(Box<serve::Args>),
    /// Run a node's agent: it registers the node, and reports its faulty and busy GPUs
    Agent(agent::Args),
    /// Run a part of the Kubernetes plugin
    #[command(subcommand)]
    Kube(Box<kube::Command>),
    /// Rate the GPU sets that this node's kubelet has handed out, changing nothing
    Audit(audit::Args),
    /// Make a token for the service
    Token(token::Args),
    /// List, add, label, cordon, drain or remove the service's nodes
    Nodes(nodes::Args),
    /// Show or replace the service's queues
    Queues(queues::Args),
    /// Ask the service for GPUs
    Allocate(allocate::Args),
    /// End allocations
    Release(release::Args),
    /// List the allocations that hold GPUs or wait for them
    List(list::Args),
    /// Say why an allocation waits, or why it is where it is
    Explain(explain::Args),
    /// Print what has happened at the service
    Events(history::EventArgs),
    /// Say who held which GPU when
    History(history::HistoryArgs),
    /// Save the state of a running service
    Backup(backup::BackupArgs),
    /// Put a backup into the store of a stopped service
    Restore(backup::RestoreArgs),
    /// Replay jobs on a simulated cluster, under our placement rule and four others
    Simulate(simulate::Args),
    /// Allocate GPUs, and run a command once for each
    Run(run::Args),
    /// Time a collective operation, and verify its result
    Bench(bench::Args),
    /// Join the clique that the environment names, and verify an allreduce
    Rank(rank::Args),
    /// Check NVML and NCCL on this machine's real GPUs
    Selftest,
    /// Work beside a YARN NodeManager
    #[command(subcommand)]
    Yarn(yarn::Action),
    /// Print a shell's completions for this command
    Completions(manual::CompletionArgs),
    /// Write the man pages, for the packages
    #[command(hide = true)]
    Man(manual::ManArgs),
    /// Clear away the job of a `run` that was killed
    #[command(hide = true)]
    Guard,
    /// Run one node's part of a job, for its agent
    #[command(hide = true)]
    Task,
}

fn main() -> ExitCode {
    run().map_or_else(Failure::report, |()| ExitCode::SUCCESS)
}

fn run() -> Result<(), Failure> {
    let command = || settings::configurable(Cli::command());
    let cli = Cli::from_arg_matches(&settings::matches(command())?).map_err(Failure::bad_input)?;
    match cli.command {
        Command::Demo(args) => demo::run(args),
        Command::Topo(args) => topo::run(args),
        Command::Place(args) => place::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::Health(args) => health::run(args),
        Command::Serve(args) => serve::run(*args),
        Command::Agent(args) => agent::run(args),
        Command::Kube(command) => kube::run(*command),
        Command::Audit(args) => audit::run(args),
        Command::Token(args) => token::run(args),
        Command::Events(args) => history::events(args),
        Command::History(args) => history::history(args),
        Command::Backup(args) => backup::backup(args),
        Command::Restore(args) => backup::restore(args),
        Command::Task => run::task(),
        Command::Nodes(args) => nodes::run(args),
        Command::Queues(args) => queues::run(args),
        Command::Allocate(args) => allocate::run(args),
        Command::Release(args) => release::run(args),
        Command::List(args) => list::run(args),
        Command::Explain(args) => explain::run(args),
        Command::Simulate(args) => simulate::run(args),
        Command::Run(args) => run::run(args),
        Command::Bench(args) => bench::run(args),
        Command::Rank(args) => rank::run(args),
        Command::Guard => tightknit_agent::guard().map_err(Into::into),
        Command::Selftest => selftest::run(),
        Command::Yarn(action) => yarn::run(action),
        Command::Completions(args) => manual::completions(args, command()),
        Command::Man(args) => manual::man_pages(args, command()),
    }
}
