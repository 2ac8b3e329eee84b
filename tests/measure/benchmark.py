"""Times the same allreduce job on 4 of 7 nodes, one of them slow, before and after measuring."""

import json
import statistics
import time

from cluster import FULL_MBIT, SLOW_MBIT, TIGHTKNIT, Cluster, slow

JOB = ["--gpus", 1, "--containers", 4, "--", TIGHTKNIT, "bench", "allreduce", "--join"]
JOB += ["--bytes", "1M", "--iterations", 10, "--format", "json"]


def time_job(cluster):
    """The median over three runs of an allreduce's milliseconds, and the job's nodes."""
    times = []
    for _ in range(3):
        job = cluster.run_job(*JOB)
        log = cluster.cli("logs", job["id"])
        report, _ = json.JSONDecoder().raw_decode(log[log.index("{") :])
        times.append(report["results"][0]["median_us"] / 1000)
    return statistics.median(times), job["attempts"][0]["nodes"]


with Cluster(7) as cluster:
    cluster.throttle("n01")
    before, nodes = time_job(cluster)
    print(f"Links of {FULL_MBIT} Mbit/s, and of {SLOW_MBIT} on n01")
    print(f"Before: {before:.0f} ms on {nodes}")
    start = time.monotonic()
    found = slow(cluster.json("measure")["nodes"])
    print(f"Measuring took {time.monotonic() - start:.1f} s, and found {found}")
    after, nodes = time_job(cluster)
    print(f"After: {after:.0f} ms on {nodes}, which is {before / after:.1f} times as fast")
