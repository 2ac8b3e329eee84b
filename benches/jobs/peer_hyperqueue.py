"""HyperQueue from PyPI. Run as a program, this file is its server and its worker.

The package has no `hq` command, and its worker offers only `cpus`. So 8 of those stand for the
GPUs. They are an indexed resource, as a worker's GPUs would be. Its server keeps no journal.
"""

import signal
import sys
from pathlib import Path

import hyperqueue
from contestant import ENVIRONMENT, GPUS, Contestant, Job, wait_until
from hyperqueue.cluster import LocalCluster, WorkerConfig
from hyperqueue.ffi.protocol import ResourceRequest


class HyperQueue(Contestant):
    gpus_variable = "HQ_CPUS"
    index_variable = "HQ_TASK_ID"

    def start(self) -> None:
        self.start_daemon("hyperqueue", sys.executable, __file__, self.folder)
        wait_until("HyperQueue has its worker", (self.folder / "ready").exists)
        self.client = hyperqueue.Client(self.folder / "server")
        self.task_counts: dict[int, int] = {}

    def submit(self, job: Job) -> None:
        self.submit_array(job, 1)

    def submit_array(self, job: Job, count: int) -> None:
        tasks = hyperqueue.Job(default_workdir=self.folder, default_env=ENVIRONMENT)
        resources = ResourceRequest(cpus=job.gpus)
        output = job.output and str(job.output)
        for _ in range(count):
            command = ["/bin/sh", "-c", job.script]
            tasks.program(command, stdout=output, stderr=None, resources=resources)
        self.task_counts[self.client.submit(tasks).id] = count

    def count_succeeded(self) -> int:
        # The client's own call would draw a progress bar.
        failed = self.client.connection.wait_for_jobs(list(self.task_counts), lambda _: None)
        return sum(count for job, count in self.task_counts.items() if job not in failed)


def serve(folder: Path) -> None:
    (folder / "server").mkdir()
    with LocalCluster(str(folder / "server"), WorkerConfig(cores=GPUS)):
        (folder / "ready").touch()
        signal.pause()


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
