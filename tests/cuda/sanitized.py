"""Run by test_cuda_memory.py, in a process that has the address sanitizer."""

import torch

from stqla.targets.cuda import backend as cuda
from tests.cuda.cases import DTYPES, check, engine
from tests.cuda.host import SANITIZED, simulated

assert SANITIZED
with simulated() as driver:
    cases = [("tlstm", 38, dtype) for dtype in DTYPES]
    cases += [("gru", 7, torch.bfloat16), ("convolution and matrix", 35, torch.float32)]
    for name, width, dtype in cases:
        each = engine(name, width, reset=dtype is torch.float64)
        for driver.descending in (False, True):
            check(each, dtype, "cpu", steps=37)
    print("all in bounds", flush=True)

    # The sanitizer must be able to see these kernels: this output is one step short.
    each, empty = engine("tlstm", 38), cuda.empty

    def short(shape, dtype, device):
        return empty((shape[0] - (len(shape) == 3), *shape[1:]), dtype, device)

    cuda.empty = short
    check(each, torch.float32, "cpu", steps=37)
