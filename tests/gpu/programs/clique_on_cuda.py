"""A rank of the Python clique on PyTorch's CUDA tensors. The argument names the case."""

import os
import sys

import tightknit
import torch

# NCCL before 2.29.7 loses the last values of a one-rank average of this many.
LENGTH = 262_147
# Graphs stay alive to the end of the process, which must exit all the same.
graphs: list[torch.cuda.CUDAGraph] = []


def join() -> tightknit.Clique:
    device = int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()
    if int(os.environ["WORLD_SIZE"]) > torch.cuda.device_count():
        # NCCL lets ranks share a GPU if it takes them to be on different hosts.
        os.environ["NCCL_HOSTID"] = f"host-{os.environ['RANK']}"
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        os.environ["NCCL_IB_DISABLE"] = "1"
    torch.cuda.set_device(device)
    return tightknit.join(device=device, transport="nccl")


def filled(
    clique: tightknit.Clique, value: float, blocks: int = 1, dtype: torch.dtype = torch.float32
) -> torch.Tensor:
    return torch.full((blocks * LENGTH,), value, dtype=dtype, device=clique.device)


def expect(tensor: torch.Tensor, value: float, subject: str) -> None:
    wrong = int((tensor != value).sum())
    if wrong:
        print(f"{subject}: {wrong} of {tensor.numel()} values are not {value}", file=sys.stderr)
        # A rank that left in good order would wait for the other, which may be waiting for it.
        os._exit(1)


def sum_of_ranks(clique: tightknit.Clique) -> int:
    """Rank r gives r + 1."""
    return clique.size * (clique.size + 1) // 2


def tensors(clique: tightknit.Clique) -> None:
    own = clique.rank + 1
    for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.int64):
        summed = filled(clique, own, dtype=dtype)
        clique.allreduce(summed)
        doubled = filled(clique, 2 * own, dtype=dtype)
        average = filled(clique, 0, dtype=dtype)
        clique.allreduce(doubled, "average", out=average)
        clique.synchronize()
        expect(summed, sum_of_ranks(clique), f"a sum of {dtype}")
        expect(average, clique.size + 1, f"an average of {dtype}")

    block = filled(clique, own)
    gathered = filled(clique, 0, blocks=clique.size)
    clique.allgather(block, out=gathered)
    swapped = filled(clique, own, blocks=clique.size)
    clique.all_to_all(swapped)
    clique.synchronize()
    for rank in range(clique.size):
        part = slice(rank * LENGTH, (rank + 1) * LENGTH)
        expect(gathered[part], rank + 1, "an allgather")
        expect(swapped[part], rank + 1, "an all-to-all")


def streams(clique: tightknit.Clique) -> None:
    """The sum is right only if it is queued behind the side stream's own work."""
    steps = 200
    for _ in range(3):
        side = torch.cuda.Stream()
        with torch.cuda.stream(side):
            data = filled(clique, 0, blocks=8)
            for _ in range(steps):
                data += clique.rank + 1
            clique.allreduce(data)
        # The default stream, on which the values are read, does not wait for the side stream.
        clique.synchronize()
        expect(data, steps * sum_of_ranks(clique), "a sum on a side stream")


def graph(clique: tightknit.Clique) -> None:
    source = filled(clique, 0)
    result = filled(clique, 0)
    # The first call connects the ranks, which is no work for a graph.
    clique.allreduce(source, out=result)
    clique.synchronize()

    captured = torch.cuda.CUDAGraph()
    graphs.append(captured)
    with torch.cuda.graph(captured):
        clique.allreduce(source, out=result)
    for step in range(1, 4):
        source.fill_(step * (clique.rank + 1))
        captured.replay()
        clique.synchronize()
        expect(result, step * sum_of_ranks(clique), f"replay {step} of a graph")


def until_killed(clique: tightknit.Clique) -> None:
    """Sums until the other rank dies. It waits through torch, which only an abort can free."""
    data = filled(clique, 0)
    clique.allreduce(data)
    clique.synchronize()
    print("summing")
    try:
        while True:
            clique.allreduce(data)
            torch.cuda.synchronize()
    except tightknit.CliqueError as error:
        print(error)
    expect(filled(clique, 7), 7, "a tensor after the failure")


CASES = {"tensors": tensors, "streams": streams, "graph": graph, "until-killed": until_killed}

if __name__ == "__main__":
    # The clique is left open, so that it is closed at exit as in most programs.
    joined = join()
    CASES[sys.argv[1]](joined)
    print("verified")
