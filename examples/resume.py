"""A DistributedDataParallel script that goes on from its last checkpoint when it is run again.

    tightknit submit --gpus 2 -- python examples/resume.py checkpoint.pt

It saves on SIGTERM, which a preemption, a drain or a GPU fault brings, and every few steps, since a
lost node gives no warning. The checkpoint must be in a folder that all nodes share. It trains on
the CPU, so it runs on simulated GPUs too.
"""

import argparse
import os
import signal
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

TRUE_WEIGHTS = torch.tensor([[2.0], [-3.0], [0.5]])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Fits a line, and resumes from its checkpoint.")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save-every", type=int, default=20, metavar="STEPS")
    parser.add_argument(
        "--step-seconds", type=float, default=0.1, help="a pause that stands in for a larger model"
    )
    return parser.parse_args()


def report(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def load(path: Path, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> int:
    """Returns how many steps are done. Only rank 0 reads, so that all ranks get the same state."""
    shared: list[dict[str, Any] | None] = [None]
    if dist.get_rank() == 0 and path.exists():
        shared = [torch.load(path)]
    dist.broadcast_object_list(shared)
    state = shared[0]
    if state is None:
        return 0
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    return int(state["step"])


def save(path: Path, model: torch.nn.Module, optimizer: torch.optim.Optimizer, step: int) -> None:
    """Replaces the checkpoint in one move, so that a crash leaves the old one whole."""
    if dist.get_rank() == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix=path.name, delete=False) as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, path)
    report(f"saved step {step}")
    dist.barrier()


def is_set_on_any_rank(event: threading.Event) -> bool:
    """SIGTERM reaches the ranks at different times, and they must all stop after the same step."""
    flag = torch.tensor(int(event.is_set()))
    dist.all_reduce(flag, dist.ReduceOp.MAX)
    return bool(flag)


def train_step(model: torch.nn.Module, optimizer: torch.optim.Optimizer, step: int) -> None:
    # The data depend only on the step and the rank, so a run that resumes sees the same data.
    generator = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
    features = torch.randn(16, 3, generator=generator)
    optimizer.zero_grad()
    loss = (model(features) - features @ TRUE_WEIGHTS).square().mean()
    torch.autograd.backward(loss)
    optimizer.step()


def main() -> None:
    arguments = parse_arguments()
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    line = torch.nn.Linear(3, 1)
    model = DistributedDataParallel(line)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
    step = load(arguments.checkpoint, line, optimizer)

    # Until here there is nothing to save, and SIGTERM may simply end the process.
    told_to_stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda _number, _frame: told_to_stop.set())
    report(f"{dist.get_world_size()} ranks start after step {step}")
    must_stop = False
    while step < arguments.steps and not must_stop:
        step += 1
        train_step(model, optimizer, step)
        time.sleep(arguments.step_seconds)
        must_stop = is_set_on_any_rank(told_to_stop)
        if must_stop or step % arguments.save_every == 0 or step == arguments.steps:
            save(arguments.checkpoint, line, optimizer, step)

    if step < arguments.steps:
        # The service knows that it stopped the job, and runs it again whatever its exit code.
        report(f"stopped after step {step}")
    else:
        report("learned " + ", ".join(f"{weight:.2f}" for weight in line.weight[0].tolist()))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
