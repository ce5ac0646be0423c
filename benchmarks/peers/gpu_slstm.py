"""sLSTM's recurrence, in each back end of FlashRNN."""

from functools import partial
from math import inf

import torch

import stqla

from .gpu import Sides, agree, imported, output_of, training

# sLSTM after its input's products, which FlashRNN leaves to its caller. The gates are in its order.
SLSTM = """cell SLSTM(x: X) -> h: (G, K)
    size K = 16
    size G = H / K
    param Ri, Rf, Rz, Ro: K -> K per G
    param bi, bf, bz, bo: (G, K) = 0
    init m = -inf
    xi, xf, xz, xo = split(x, (G, K), (G, K), (G, K), (G, K))
    log_i = xi + Ri @ h[t-1] + bi
    log_f = logsigmoid(xf + Rf @ h[t-1] + bf) + m[t-1]
    m = max(log_f, log_i)
    c = exp(log_f - m) * c[t-1] + exp(log_i - m) * tanh(xz + Rz @ h[t-1] + bz)
    n = exp(log_f - m) * n[t-1] + exp(log_i - m)
    h = sigmoid(xo + Ro @ h[t-1] + bo) * c / n"""
# Each of its back ends, and the most units that it takes in a head.
FLASHRNN = {"FlashRNN cuda_fused": inf, "FlashRNN cuda": inf, "FlashRNN triton_fused": 64}


class SLSTMSides(Sides):
    """In bfloat16, with the batch first."""

    def __init__(self, device, head, shape):
        self.head, options = min(head, shape.width), {"device": device, "dtype": torch.bfloat16}
        self.peers = [name for name, most in FLASHRNN.items() if self.head <= most]
        widths, sizes = (4 * shape.width, shape.width), {"K": self.head}
        cell = stqla.parse(SLSTM)
        self.layer = stqla.compile(cell, *widths, sizes=sizes, batch_first=True, **options)
        self.x, self.seed = (torch.randn(shape.batch, shape.time, n, **options) for n in widths)
        self.ours = training(output_of(self.layer), [self.x], self.seed, [*self.layer.parameters()])

    def theirs(self, name):
        function = partial(imported("flashrnn.flashrnn"), function="slstm", backend=name.split()[1])
        stored = self.layer.l0.state_dict()
        weights = [torch.stack([stored[kind + gate] for gate in "ifzo"]) for kind in "Rb"]

        def peer(x):
            return function(x.unflatten(2, (4, -1, self.head)), *weights)[0][0].flatten(2)

        work = training(peer, [self.x], self.seed, [each.requires_grad_() for each in weights])
        return work if agree(self.ours()[:1], work()[:1]) else None
