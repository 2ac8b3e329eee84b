//! The `tightknit` command: arguments in, results on standard output, logs on standard error.
//!
//! `commands/` has a module for each subcommand, and `args/` has the flags that they share. The
//! work itself is done by the workspace's libraries.

mod allocator;
mod args;
mod commands;
mod facts;
mod failure;
mod help;
mod input;
mod layout;
mod logging;
mod output;
mod process;
mod runtime;
mod service;
mod set_text;
mod settings;

use std::process::ExitCode;

use clap::{Args as _, CommandFactory, FromArgMatches, Parser, Subcommand};

use commands::allocations::{allocate, explain, list, release};
use commands::jobs::{self, cancel, logs, shell, submit, wait};
use commands::{
    agent, audit, backup, bench, demo, doctor, events, health, history, kube, manual, measure,
    nodes, place, queues, rank, restore, run, selftest, serve, simulate, token, topo, usage, yarn,
};
use failure::Failure;

/// A GPU scheduler that gives each job the best-connected GPUs.
#[derive(Parser)]
#[command(
    version,
    after_help = "`tightknit COMMAND --help` describes a command.\n\
                  Exit codes: 0 success, 1 nothing fits or a check failed, 2 bad input or usage."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show a placement and an allreduce on it, step by step
    Demo(demo::Args),
    /// Print or draw a machine's GPUs, links and weights
    Topo(topo::Args),
    /// Choose the best GPUs for a job, and say why
    Place(place::Args),
    /// Say what is wrong with a machine or all nodes, and how to fix it
    Doctor(doctor::Args),
    /// Time this machine's GPU links, or find a service's slow nodes
    Measure(measure::Args),
    /// Watch this machine's GPUs, and print each change of health
    Health(health::Args),
    /// Run the scheduler as a service, with its REST API and web page
    Serve(Box<serve::Args>),
    /// Run a node's agent, which reports its GPUs and starts its jobs
    Agent(agent::Args),
    /// Check a Kubernetes cluster, or run a part of the plugin
    #[command(subcommand)]
    Kube(Box<kube::Command>),
    /// Rate the GPU sets that this node's kubelet gave to its pods
    Audit(audit::Args),
    /// Create an access token for a user, a node or an admin
    Token(token::Args),
    /// List, add, label, cordon, drain or remove the service's nodes
    Nodes(nodes::Args),
    /// Show or replace the service's queues
    Queues(queues::Args),
    /// Queue a command, to be run on GPUs when they are free
    Submit(Box<submit::Args>),
    /// List jobs, or show one with its attempts
    Jobs(jobs::list::Args),
    /// Print a job's output
    Logs(logs::Args),
    /// Wait until jobs have ended, and exit with their code
    Wait(wait::Args),
    /// Cancel jobs
    Cancel(cancel::Args),
    /// Open a terminal on allocated GPUs
    Shell(Box<shell::Args>),
    /// Book GPUs, without running anything on them
    Allocate(allocate::Args),
    /// Give an allocation's GPUs back, or take it out of the queue
    Release(release::Args),
    /// List the allocations that hold GPUs or wait for them
    List(list::Args),
    /// Say why an allocation waits, or why it got the GPUs that it has
    Explain(explain::Args),
    /// Print the service's log of events
    Events(events::Args),
    /// Show who held which GPU, and when
    History(history::Args),
    /// Add up GPU-hours by user, queue or model
    Usage(usage::Args),
    /// Save the state of a running service
    Backup(backup::Args),
    /// Restore a backup into the store of a stopped service
    Restore(restore::Args),
    /// Compare placement rules by replaying jobs on a simulated cluster
    Simulate(simulate::Args),
    /// Run a command in the foreground, with a process for each GPU
    Run(Box<run::Args>),
    /// Time a collective operation, and verify its result
    Bench(bench::Args),
    /// Test a job's collectives from inside it, as one of its ranks
    Rank(rank::Args),
    /// Check NVML and NCCL on this machine's real GPUs
    Selftest,
    /// Run the helpers of the plugin for YARN's NodeManager
    #[command(subcommand)]
    Yarn(yarn::Action),
    /// Print a shell's completions for this command
    Completions(manual::CompletionArgs),
    /// Write the man pages, for the packages
    #[command(hide = true)]
    Man(manual::ManArgs),
    /// Be one rank of a measurement
    #[command(hide = true, subcommand)]
    MeasureRank(measure::rank::Action),
    /// Clean up the job of a `run` that was killed
    #[command(hide = true)]
    Guard,
}

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            output::stderr_line("error", &failure.message);
            ExitCode::from(failure.exit_code)
        }
    }
}

/// The definition of the whole command line.
fn definition() -> clap::Command {
    help::group_commands(settings::make_configurable(Cli::command()))
}

/// The arguments of a valid `submit`. Scripts call that once for each job, so only its own flags
/// are built. Help and bad usage are left to the whole definition.
fn parse_submit_alone() -> Option<submit::Args> {
    let mut words = std::env::args_os().skip(1).peekable();
    if words.peek()? != "submit" {
        return None;
    }
    let command = submit::Args::augment_args(clap::Command::new("submit"));
    let matches = command.try_get_matches_from(words).ok()?;
    submit::Args::from_arg_matches(&matches).ok()
}

fn run() -> Result<(), Failure> {
    // A supervisor starts with every task, so it is spared building the whole command line.
    if std::env::args_os().skip(1).eq([agent::SUPERVISOR_COMMAND]) {
        return agent::supervise();
    }
    if let Some(args) = parse_submit_alone() {
        return submit::run(args);
    }
    let matches = settings::parse_command_line(definition)?;
    let cli = Cli::from_arg_matches(&matches).map_err(Failure::bad_input)?;
    match cli.command {
        Command::Demo(args) => demo::run(args),
        Command::Topo(args) => topo::run(args),
        Command::Place(args) => place::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::Measure(args) => measure::run(args),
        Command::MeasureRank(action) => measure::rank::run(action),
        Command::Health(args) => health::run(args),
        Command::Serve(args) => serve::run(*args),
        Command::Agent(args) => agent::run(args),
        Command::Kube(command) => kube::run(*command),
        Command::Audit(args) => audit::run(args),
        Command::Token(args) => token::run(args),
        Command::Events(args) => events::run(args),
        Command::History(args) => history::run(args),
        Command::Usage(args) => usage::run(args),
        Command::Backup(args) => backup::run(args),
        Command::Restore(args) => restore::run(args),
        Command::Nodes(args) => nodes::run(args),
        Command::Queues(args) => queues::run(args),
        Command::Submit(args) => submit::run(*args),
        Command::Jobs(args) => jobs::list::run(args),
        Command::Logs(args) => logs::run(args),
        Command::Wait(args) => wait::run(args),
        Command::Cancel(args) => cancel::run(args),
        Command::Shell(args) => shell::run(*args),
        Command::Allocate(args) => allocate::run(args),
        Command::Release(args) => release::run(args),
        Command::List(args) => list::run(args),
        Command::Explain(args) => explain::run(args),
        Command::Simulate(args) => simulate::run(args),
        Command::Run(args) => run::run(*args),
        Command::Bench(args) => bench::run(args),
        Command::Rank(args) => rank::run(args),
        Command::Selftest => selftest::run(),
        Command::Yarn(action) => yarn::run(action),
        Command::Completions(args) => manual::completions(args, definition()),
        Command::Man(args) => manual::man_pages(args, definition()),
        Command::Guard => run::guard(),
    }
}
