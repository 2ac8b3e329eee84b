//! A module for each subcommand: its flags, and a `run` that calls a library and prints the result.
//!
//! `local_ranks` and `local_service` are no subcommands: `demo`, `selftest` and `bench` use them.

pub mod agent;
pub mod allocations;
pub mod audit;
pub mod backup;
pub mod bench;
pub mod demo;
pub mod doctor;
pub mod events;
pub mod health;
pub mod history;
pub mod jobs;
pub mod kube;
pub mod kube_check;
mod local_ranks;
mod local_service;
pub mod manual;
pub mod measure;
pub mod nodes;
pub mod place;
pub mod queues;
pub mod rank;
pub mod restore;
pub mod run;
pub mod selftest;
pub mod serve;
pub mod simulate;
pub mod token;
pub mod topo;
pub mod usage;
pub mod yarn;
