"""Filters from `torchlpc`, which has gradients, and from `filterpy` and SciPy, which have none."""

import numpy as np
import torch
from torch.nn import functional as F

from .authors import batch_first, peer


def _newest_first(tensor):
    return batch_first(tensor).flip(2)


def _channels_first(tensor):
    return tensor.permute(2, 1, 0)


@peer(_newest_first)
def allpole(w, n):
    from torchlpc import sample_wise_lpc

    return lambda x, a: torch.stack([sample_wise_lpc(each, a) for each in x.unbind(2)], 2)


@peer(_channels_first)
def biquad(w, n):
    """Each section is three taps and then two poles."""
    from torchlpc import sample_wise_lpc

    def forward(x):
        y = x.flatten(0, 1)
        for b0, b1, b2, _, a1, a2 in w.sos:
            y = F.pad(y, (2, 0))
            y = b0 * y[:, 2:] + b1 * y[:, 1:-1] + b2 * y[:, :-2]
            y = sample_wise_lpc(y, torch.stack([a1, a2]).expand(*y.shape, 2))
        return y.view_as(x)

    return forward


@peer(_channels_first)
def sosfilt(w, n):
    from scipy import signal

    sos = w.sos.detach().numpy()
    sos[:, 3] = 1  # The cell ignores this column, and SciPy checks it.
    return lambda x: torch.from_numpy(signal.sosfilt(sos, x.detach().numpy()))


@peer(batch_first)
def kalman(w, n, likelihood=False):
    """Gives the means, or else the log-likelihoods, which `filterpy` works out only when asked."""
    from filterpy.kalman import KalmanFilter

    def run(row):
        model = KalmanFilter(n.H, n.X)
        model.F, model.H = w.F.detach().double().numpy(), w.C.detach().double().numpy()
        model.Q, model.R = ((m + m.T).detach().double().numpy() / 2 for m in (w.Q, w.R))
        for z in row:
            model.predict()
            model.update(z)
            yield [model.log_likelihood] if likelihood else model.x[:, 0]

    return lambda z: torch.from_numpy(np.array([[*run(row)] for row in z.detach().numpy()]))


TRAINING = {"allpole": {"torchlpc": allpole}, "biquad": {"torchlpc": biquad}}
FORWARD = {
    "allpole": {"torchlpc": allpole},
    "biquad": {"SciPy": sosfilt, "torchlpc": biquad},
    "kalman": {"filterpy": kalman},
}
