"""Runs the example that is named, which would take Gloo in silence if CUDA did not work."""

import runpy
import sys

import torch

if not torch.cuda.is_available():
    sys.exit("PyTorch cannot use the granted GPUs")
runpy.run_path(sys.argv[1], run_name="__main__")
