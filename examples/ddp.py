"""An ordinary DistributedDataParallel script, which knows nothing of what starts it."""

import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def main() -> None:
    on_gpu = torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
    dist.init_process_group("nccl" if on_gpu else "gloo")
    torch.manual_seed(dist.get_rank())
    line = torch.nn.Linear(3, 1).to(device)
    model = DistributedDataParallel(line)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    truth = torch.tensor([[2.0], [-3.0], [0.5]], device=device)
    for _ in range(100):
        features = torch.randn(16, 3, device=device)
        optimizer.zero_grad()
        loss = (model(features) - features @ truth).square().mean()
        torch.autograd.backward(loss)
        optimizer.step()
    weights = ", ".join(f"{weight:.2f}" for weight in line.weight[0].tolist())
    print(f"rank {dist.get_rank()} of {dist.get_world_size()} learned {weights}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
