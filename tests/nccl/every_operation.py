"""A rank that makes every operation on GPU memory, and leaves. It does not look at the values."""

import json
import os

import tightknit
from on_gpu import OnGpu

with tightknit.join() as clique:
    rank = clique.rank
    size = clique.size
    last = size - 1
    block = OnGpu(1000)
    other_block = OnGpu(1000)
    whole = OnGpu(1000 * size)
    other_whole = OnGpu(1000 * size)

    for op in ("sum", "product", "min", "max", "average"):
        clique.allreduce(block, op)
        clique.reduce(block, op, root=last, out=other_block)
        clique.reduce_scatter(whole, op, out=block)
    clique.broadcast(block, root=last)
    clique.allgather(block, out=whole)
    clique.gather(block, root=last, out=whole)
    clique.scatter(whole, root=last, out=block)
    clique.all_to_all(whole)
    clique.all_to_all(whole, out=other_whole)
    clique.send_receive(block, (rank + 1) % size, other_block, (rank - 1) % size)
    if size > 1 and rank == 0:
        clique.send(block, last)
    if size > 1 and rank == last:
        clique.receive(block, 0)
    clique.synchronize()

    report = {
        "rank": rank,
        "transport": clique.transport,
        "nccl_id": clique.nccl_id.hex(),
        "allocation": os.environ["TIGHTKNIT_CLIQUE"],
        "gpus": os.environ["CUDA_VISIBLE_DEVICES"],
    }
print("report", json.dumps(report))
