"""Debian's Slurm, tuned by its High Throughput Computing Administration Guide."""

import os
import platform
from pathlib import Path

from contestant import GPUS, Contestant, Job, wait_until

# The guide's sample values suit a large cluster: they gather work for seconds before scheduling it.
# With 8 GPUs that leaves them idle, so here nothing is delayed.
SCHEDULER_PARAMETERS = "batch_sched_delay=0"

CONFIGURATION = """\
ClusterName=bench
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=nobody
SlurmdUser=nobody
AuthInfo=socket={folder}/munge.socket
PluginDir={plugins}
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
MpiDefault=none

# As the guide advises, but for MinJobAge: ended jobs are kept, so that they can be counted.
AccountingStorageType=accounting_storage/none
JobAcctGatherType=jobacct_gather/none
JobCompType=jobcomp/none
PriorityType=priority/basic
SchedulerType=sched/builtin
SchedulerParameters={scheduler_parameters}
SlurmctldPort=6820-6823
SlurmctldDebug=error
SlurmdDebug=error
MinJobAge=7200

# Not in the guide: Slurm schedules as soon as an epilog has ended, and otherwise once a second.
Epilog=/bin/true
EpilogMsgTime=0

# The cheapest ways to track and bind a job's processes.
ProctrackType=proctrack/pgid
TaskPlugin=task/none

# The node claims a core for each GPU, so that only GPUs limit how many jobs run.
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
GresTypes=gpu
MaxArraySize=10001
NodeName=a NodeHostname=localhost NodeAddr=127.0.0.1 CPUs={gpus} Gres=gpu:{gpus}
PartitionName=all Nodes=a Default=YES State=UP
"""


class Slurm(Contestant):
    gpus_variable = "CUDA_VISIBLE_DEVICES"
    index_variable = "SLURM_ARRAY_TASK_ID"

    def __init__(self, folder: Path, unpacked: Path, scheduler_parameters: str) -> None:
        super().__init__(folder)
        self.commands = unpacked / "usr/bin"
        self.daemons = unpacked / "usr/sbin"
        libraries = unpacked / f"usr/lib/{platform.machine()}-linux-gnu"
        plugins = libraries / "slurm-wlm"
        self.environment["LD_LIBRARY_PATH"] = f"{plugins}:{libraries}"
        self.environment["SLURM_CONF"] = str(folder / "slurm.conf")
        configuration = CONFIGURATION.format(
            folder=folder, plugins=plugins, gpus=GPUS, scheduler_parameters=scheduler_parameters
        )
        (folder / "slurm.conf").write_text(configuration)
        # Slurm numbers only those GPUs that have a device file.
        for gpu in range(GPUS):
            (folder / f"gpu{gpu}").symlink_to(os.devnull)
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-{GPUS - 1}]\n")

    def start(self) -> None:
        self.start_munge()
        (self.folder / "state").mkdir()
        (self.folder / "spool").mkdir()
        self.start_daemon("slurmctld", self.daemons / "slurmctld", "-D")
        step_daemon = self.daemons / "slurmstepd"
        self.start_daemon("slurmd", self.daemons / "slurmd", "-D", "-d", step_daemon)
        wait_until("Slurm's node is idle", self.is_node_idle)

    def start_munge(self) -> None:
        key = self.folder / "munge.key"
        key.touch(mode=0o600)
        key.write_bytes(os.urandom(128))
        files = ["key-file", "socket", "pid-file", "seed-file"]
        flags = [f"--{file}={self.folder}/munge.{file.removesuffix('-file')}" for file in files]
        # Without --force it would refuse a folder that is not root's.
        flags += ["--foreground", "--force", "--num-threads=10"]
        self.start_daemon("munged", self.daemons / "munged", *flags)
        wait_until("munged listens", (self.folder / "munge.socket").exists)

    def is_node_idle(self) -> bool:
        return self.call(self.commands / "sinfo", "--noheader", "--format=%T").strip() == "idle"

    def submit(self, job: Job) -> None:
        self.sbatch(job)

    def submit_array(self, job: Job, count: int) -> None:
        self.sbatch(job, f"--array=0-{count - 1}")

    def sbatch(self, job: Job, *flags: str) -> None:
        needs = [f"--gres=gpu:{job.gpus}", f"--output={job.output or '/dev/null'}"]
        self.call(self.commands / "sbatch", *needs, *flags, f"--wrap={job.script}")

    def count_succeeded(self) -> int:
        listed = self.call(self.commands / "squeue", "--noheader", "--array", "--states=COMPLETED")
        return len(listed.splitlines())
