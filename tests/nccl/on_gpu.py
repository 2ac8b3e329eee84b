"""The stand-in's device memory is host memory, so a NumPy array can pass for a GPU's."""

import numpy as np


class OnGpu:
    def __init__(self, length, value=1, stream=None):
        self.array = np.full(length, value, "f4")
        self.__cuda_array_interface__ = self.array.__array_interface__ | {"stream": stream}
