"""minGRU's gates and recurrence, with the gates in eager PyTorch round a library's scan."""

from functools import partial

import torch
import torch.nn.functional as F

import stqla
from stqla.runtime.cuda import forcing

from .gpu import Sides, agree, imported, output_of, training

GATES = """cell Gates(z: H, n: H) -> h
    f = sigmoid(z)
    h = (1 - f) * h[t-1] + f * n"""


def _accelerated(scan, z, n):
    f = torch.sigmoid(z)
    return scan(1 - f, f * n)


def _hgrn(scan, z, n):
    return scan(torch.sigmoid(z) * n, F.logsigmoid(-z))[0]


# Each peer's function, the PyTorch around it, and the order of dimensions that it takes.
PEERS = {
    "HGRN chunk": ("fla.ops.hgrn.chunk_hgrn", _hgrn, (1, 0, 2)),
    "HGRN recurrent": ("fla.ops.hgrn.fused_recurrent_hgrn", _hgrn, (1, 0, 2)),
    "accelerated-scan warp": ("accelerated_scan.warp.scan", _accelerated, (1, 2, 0)),
    "accelerated-scan Triton": ("accelerated_scan.scalar.scan", _accelerated, (1, 2, 0)),
}


class ScanSides(Sides):
    peers = tuple(PEERS)

    def __init__(self, device, shape, dtype):
        self.gates = output_of(stqla.compile(stqla.parse(GATES), shape.width, shape.width))
        self.data = [
            torch.randn(shape, device=device, dtype=getattr(torch, dtype)) for _ in range(3)
        ]
        *inputs, seed = self.data
        self.ours = training(self.gates, inputs, seed)

    def variants(self):
        return {"whole": forcing(False)(self.ours), "split": forcing(True)(self.ours)}

    def theirs(self, name):
        path, around, order = PEERS[name]
        *inputs, seed = (each.permute(order).contiguous().detach() for each in self.data)
        work = training(partial(around, imported(path)), inputs, seed)
        return work if agree((each.permute(order) for each in self.ours()), work()) else None
