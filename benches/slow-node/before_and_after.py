"""Times the same allreduce job on 4 of 7 nodes, one of them slow, before and after measuring."""

import json
import statistics
import time

from throttled_cluster import FULL_MBIT, SLOW_MBIT, TIGHTKNIT, Cluster, slow

NODES = 7
SLOW_NODE = "n01"
RUNS = 3
JOB = ["--gpus", "1", "--containers", "4", "--", TIGHTKNIT, "bench", "allreduce", "--join"]
JOB += ["--bytes", "1M", "--iterations", "10", "--format", "json"]


def time_job(cluster: Cluster) -> tuple[float, str]:
    """The median over the runs of an allreduce's milliseconds, and all nodes that they had."""
    times = []
    nodes = set()
    for _ in range(RUNS):
        job = cluster.run_job(*JOB)
        log = cluster.cli("logs", job["id"])
        report, _ = json.JSONDecoder().raw_decode(log[log.index("{") :])
        times.append(report["results"][0]["median_us"] / 1000)
        nodes.update(job["attempts"][0]["nodes"])
    return statistics.median(times), " ".join(sorted(nodes))


def main() -> None:
    with Cluster(NODES) as cluster:
        cluster.throttle(SLOW_NODE)
        before, nodes_before = time_job(cluster)
        start = time.monotonic()
        found = cluster.json("measure")
        seconds = time.monotonic() - start
        after, nodes_after = time_job(cluster)

    print("| When | The job's nodes | An allreduce of 1 MiB | Times as fast |")
    print("|---|---|---|---|")
    print(f"| Before measuring | {nodes_before} | {before:.0f} ms | |")
    print(f"| After | {nodes_after} | {after:.0f} ms | **{before / after:.1f}×** |")
    print()
    print(f"The links carry {FULL_MBIT} Mbit/s, and that of {SLOW_NODE} {SLOW_MBIT}.")
    named = " ".join(slow(found["nodes"])) or "no node"
    print(f"Measuring took {seconds:.0f} s and {found['rounds']} rounds, and named {named}.")


if __name__ == "__main__":
    main()
