"""hold_share.py MIB FILE: keeps that memory on the job's GPU while the file exists."""

import os
import sys
import time

import torch

# The memory is not written to, which the driver does not need in order to count it.
memory = torch.empty((int(sys.argv[1]) << 20,), dtype=torch.uint8, device="cuda:0")
torch.cuda.synchronize()
print("holding", os.environ["CUDA_VISIBLE_DEVICES"], flush=True)
while os.path.exists(sys.argv[2]):
    time.sleep(0.1)
