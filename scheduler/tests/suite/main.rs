//! One program, so that what the tests share is optimised once and they all run side by side.

mod agents;
mod brute_force;
mod cluster;
mod fairness;
mod forecast;
mod gangs;
mod gangs_brute_force;
mod histories;
mod idle;
mod job_histories;
mod jobs;
mod labelled_domains;
mod large_machines;
mod measured_nodes;
mod narrowest;
mod owners;
mod pauses;
mod queues;
mod quotas;
mod recent_usage;
mod ring;
mod rules;
mod scaling;
mod support;
mod traces;
