"""Liquid and spiking networks from `ncps` and `snntorch`, and hydrologists' models."""

import torch
from torch.nn import functional as F

from .authors import adopt, batch_first, peer


def _linear(**layers):
    """The names of linear layers' parameters, for cells that call them W and b with a suffix."""
    kinds = {"W": "weight", "b": "bias"}
    return {k + key.strip("_"): f"{layers[key]}.{kinds[k]}" for key in layers for k in kinds}


def _for_each_neuron(dt, n):
    """`ncps` broadcasts a row's time span along the wrong axis, unless it is given in full."""
    return dt.expand(-1, -1, n.H)


@peer()
def cfc(w, n):
    from ncps.torch import CfC

    layer = CfC(n.X, n.H, batch_first=False, backbone_units=n.B)
    names = _linear(_="backbone.0", _1="ff1", _2="ff2", a="time_a", b="time_b")
    adopt(layer.rnn_cell, w, **names)
    return lambda x, dt: layer(x, timespans=_for_each_neuron(dt, n))[0]


@peer()
def ltc(w, n):
    from ncps.torch import LTC

    layer = LTC(n.X, n.H, batch_first=False)
    adopt(layer.rnn_cell, w, **{name: name for name in vars(w)})
    return lambda x, dt: layer(x, timespans=_for_each_neuron(dt, n))[0]


@peer()
def rsynaptic(w, n):
    from snntorch import RSynaptic

    decays = torch.empty(n.H), torch.empty(n.H)
    layer = RSynaptic(*decays, linear_features=n.H, learn_alpha=True, learn_beta=True)
    adopt(layer, w, V="recurrent.weight", c="recurrent.bias", alpha="alpha", beta="beta")

    def forward(x):
        state = [x.new_zeros(x.shape[1], n.H)] * 3
        return torch.stack([(state := layer(u, *state))[0] for u in F.linear(x, w.W, w.b)])

    return forward


@peer()
def dale(w, n, alpha=0.2, sigma=0.0):
    """No package has this cell. The matrix, the inputs and the noise are made before the loop."""

    def forward(x):
        recurrent = (alpha * w.V.abs() * w.mask * w.effect).T
        drives = alpha * F.linear(x, w.W, w.b)
        drives = drives.add(torch.randn_like(drives), alpha=(2 * alpha) ** 0.5 * sigma)
        v = r = torch.zeros_like(drives[0])
        rates = []
        for drive in drives:
            v = torch.addmm(drive.add(v, alpha=1 - alpha), r, recurrent)
            rates.append(r := v.relu())
        return torch.stack(rates)

    return forward


def _hydrology_config(model, n, **settings):
    from neuralhydrology.utils.config import Config

    dynamic = [f"x{i}" for i in range(n.X)]
    usual = {"head": "regression", "output_activation": "linear", "target_variables": ["flow"]}
    settings |= {"model": model, "hidden_size": n.H, "dynamic_inputs": dynamic}
    return Config(usual | settings), dynamic


@peer(batch_first)
def ealstm(w, n):
    from neuralhydrology.modelzoo.ealstm import EALSTM

    config, dynamic = _hydrology_config(
        "ealstm", n, static_attributes=[f"s{i}" for i in range(n.S)]
    )
    model = adopt(EALSTM(config), w, **_linear(i="input_gate"))
    adopt(model.dynamic_gates, w, Wx="weight_ih", Wh="weight_hh", b="bias")

    def forward(x, s):
        return model({"x_d": dict(zip(dynamic, x.split(1, 2), strict=True)), "x_s": s})["h_n"]

    return forward


@peer()
def mclstm(w, n):
    from neuralhydrology.modelzoo.mclstm import MCLSTM

    layer = MCLSTM(_hydrology_config("mclstm", n, mass_inputs=["rain"])[0]).mclstm
    adopt(layer, w, **_linear(i="input_gate.fc", o="output_gate.fc", r="redistribution.fc"))
    return lambda x, mass: layer(mass, x)[0]


@peer()
def hbv(w, n):
    from hydrodl2.models.hbv.hbv import Hbv

    model = Hbv({"dynamic_params": {}, "nmul": n.H}, torch.device("cpu"))

    def forward(forcing, raw):
        return model({"x_phy": forcing}, raw.expand(len(forcing), -1, -1))["streamflow"]

    return forward


LIQUID = {
    "cfc": {"ncps": cfc},
    "ltc": {"ncps": ltc},
    "rsynaptic": {"snntorch": rsynaptic},
    "dale": {"PyTorch loop": dale},
}
HYDROLOGY = {
    "ealstm": {"neuralhydrology": ealstm},
    "mclstm": {"neuralhydrology": mclstm},
    "hbv": {"hydrodl2": hbv},
}
