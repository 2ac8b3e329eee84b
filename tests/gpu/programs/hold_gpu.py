"""Keeps a CUDA context on the first visible GPU until it is killed."""

import time

import torch

memory = torch.full((1024,), 1.0, device="cuda:0")
torch.cuda.synchronize()
print("holding")
time.sleep(600)
