"""Python imports this at its start. It gives the programs of tests/gpu a CUDA that is not there."""

import sys

if any("/programs/" in argument for argument in sys.orig_argv):
    import torch_on_fake_cuda

    torch_on_fake_cuda.install()
