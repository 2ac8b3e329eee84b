//! Our placement rule beside the baselines in simulation. `docs/benchmarks.md` has the method.
//!
//! Seeds 0 to 99 are for tuning, and those used here are not. Pass `tuning` to use seeds from 0,
//! and to leave out the Philly trace. Pass `within` or `between` for one of the two tables.

mod between_nodes;
mod loads;
mod public_data;
mod row;
mod sites;
mod within_nodes;

const FIRST_PUBLISHED_SEED: u64 = 1001;

fn main() {
    let has_argument = |name: &str| std::env::args().any(|argument| argument == name);
    let is_tuning = has_argument("tuning");
    let first_seed = if is_tuning { 0 } else { FIRST_PUBLISHED_SEED };
    if !has_argument("between") {
        within_nodes::print_table(first_seed);
        println!();
    }
    if !has_argument("within") {
        let philly = if is_tuning { None } else { loads::read_philly() };
        between_nodes::print_table(first_seed, philly.as_ref());
    }
}
