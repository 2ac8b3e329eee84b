"""PyTorch's Gloo allreduce, timed as `tightknit bench` times ours.

Arguments are triples of bytes, iterations and warm-up; rank 0 prints a median for each.
Gloo has no out-of-place form here, so it gets the cheaper in-place one, whose array is refilled
outside the timing.
"""

import statistics
import sys
import time

import torch
import torch.distributed as dist


def median_us(size_bytes: int, iterations: int, warm_up: int) -> float:
    rank = dist.get_rank()
    size = dist.get_world_size()
    pattern = (torch.arange(size_bytes // 4) % 251).float()
    source = pattern * (rank + 1)
    data = source.clone()
    times = []
    for _ in range(warm_up + iterations):
        data.copy_(source)
        start = time.perf_counter_ns()
        dist.all_reduce(data)
        times.append(time.perf_counter_ns() - start)
    if not torch.equal(data, pattern * (size * (size + 1) // 2)):
        sys.exit("Gloo's sum is wrong")
    return statistics.median(times[warm_up:]) / 1e3


def main() -> None:
    dist.init_process_group("gloo")
    numbers = [int(argument) for argument in sys.argv[1:]]
    for index in range(0, len(numbers), 3):
        size_bytes, iterations, warm_up = numbers[index : index + 3]
        median = median_us(size_bytes, iterations, warm_up)
        if dist.get_rank() == 0:
            print(median)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
