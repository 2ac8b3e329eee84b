//! Loads the real service over loopback. `docs/benchmarks.md` has the method.
//!
//! By default it measures throughput on identical nodes. An `etcd://` URL as an argument names the
//! store, and the argument `soak` adds a run of a million allocations.
//!
//! The argument `mixed` measures a mixed cluster in place of that, at two sizes. Two numbers of
//! nodes may follow it.

mod harness;
mod mixed;
mod throughput;

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let arguments = Vec::from_iter(std::env::args());
    let has = |word: &str| arguments.iter().any(|argument| argument == word);
    if has("mixed") {
        let sizes = Vec::from_iter(arguments.iter().filter_map(|argument| argument.parse().ok()));
        match sizes[..] {
            [] => mixed::run(1250, 12_500).await,
            [small, large] => mixed::run(small, large).await,
            _ => panic!("give `mixed` two numbers of nodes, or none"),
        }
    } else {
        let etcd = arguments.iter().find(|argument| argument.starts_with("etcd://"));
        throughput::run(etcd.map(String::as_str), has("soak")).await;
    }
}
