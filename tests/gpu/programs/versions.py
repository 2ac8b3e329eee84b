"""Prints the versions of the software around us, and fails if PyTorch cannot use the GPU."""

import platform
import sys

import tightknit
import torch

if not torch.cuda.is_available():
    sys.exit(f"PyTorch {torch.__version__} cannot use the GPU")
print(f"Python {platform.python_version()}, PyTorch {torch.__version__}")
print(f"The package is {tightknit.__file__}", file=sys.stderr)
