"""Modules of PyTorch and of packages of cells, each given a trial's weights under its own names."""

from functools import partial

import torch

from .frameworks import Weights, in_torch


def _load(module, trial, **sources):
    """Sets each parameter to its source: a tensor, or the cell's names to join. The rest are 0."""
    weights, parameters = Weights(trial), dict(module.named_parameters())
    with torch.no_grad():
        for name, parameter in parameters.items():
            source = sources.pop(name.replace(".", "_"), torch.zeros_like(parameter))
            source = weights[source].t() if isinstance(source, str) else source
            parameter.copy_(source.reshape(parameter.shape))
    assert not sources, f"{type(module).__name__} has no {list(sources)}"
    return list(parameters.values())


def _time_first(module, trial, **sources):
    return in_torch(lambda x: module(x)[0], trial.inputs, _load(module, trial, **sources))


def _batch_first(module, trial, **sources):
    """The data is laid out as the module likes it beforehand, so that no copy is timed."""

    def swapped(x):
        return x.detach().transpose(0, 1).contiguous().transpose(0, 1)

    inputs = [swapped(trial.inputs[0]).requires_grad_()]
    weights = _load(module, trial, **sources)
    seeded = in_torch(lambda x: module(x.transpose(0, 1)).transpose(0, 1), inputs, weights)
    return lambda seed: seeded(swapped(seed))


def torch_nn(kind, gates, trial):
    sources = {
        f"{word}_{side}h_l0": " ".join(letter + side + gate for gate in gates)
        for word, letter in [("weight", "W"), ("bias", "b")]
        for side in "ih"
    }
    return _time_first(kind(trial.sizes["X"], trial.sizes["H"]), trial, **sources)


def torchrecurrent(kind, trial, **sources):
    import torchrecurrent

    module = getattr(torchrecurrent, kind)(trial.shape.width, trial.shape.width)
    return _time_first(module, trial, **{f"cells_0_{key}": each for key, each in sources.items()})


def _torchrecurrent(kind, weight_ih, weight_hh, bias_ih, **others):
    names = {"weight_ih": weight_ih, "weight_hh": weight_hh, "bias_ih": bias_ih}
    return {"torchrecurrent": partial(torchrecurrent, kind, **names, **others)}


def torchrecurrent_trnn(trial):
    return torchrecurrent("TRNN", trial, weight_ih="W V", bias_ih=_after_zeros(trial, "b"))


def torchrecurrent_multiplicative(trial):
    names = {"weight_ih": "Wm Wi Wf Wg Wo", "weight_hh": "Um", "weight_mh": "Ui Uf Ug Uo"}
    return torchrecurrent("MultiplicativeLSTM", trial, **names, bias_mh="bi bf bg bo")


def _after_zeros(trial, name):
    bias = Weights(trial)[name]
    return torch.cat([torch.zeros_like(bias), bias])


def sru(trial):
    from sru import SRUCell

    weights = Weights(trial)
    interleaved = torch.stack([weights["W"], weights["Wf"], weights["Wr"]], -1)
    module = SRUCell(trial.shape.width, trial.shape.width, rescale=False)
    return _time_first(module, trial, weight=interleaved, weight_c="vf vr", bias="bf br")


def mingru(trial):
    from minGRU_pytorch import minGRU

    return _batch_first(minGRU(trial.shape.width), trial, to_hidden_and_gate_weight="Wh Wz")


def mambapy(trial):
    from mambapy.mamba import MambaBlock, MambaConfig

    weights, sizes = Weights(trial), trial.sizes
    block = MambaBlock(MambaConfig(sizes["H"], 1, dt_rank=sizes["R"], d_state=sizes["N"]))
    taps = torch.stack([weights[f"k{index}"] for index in (3, 2, 1, 0)], -1)
    matrices = {"in": "Wp Wz", "x": "Wr WB WC", "dt": "Wdt", "out": "Wy"}
    sources = {f"{name}_proj_weight": source for name, source in matrices.items()}
    sources |= {"conv1d_weight": taps, "conv1d_bias": "bk", "dt_proj_bias": "bdt"}
    return _batch_first(block, trial, **sources, A_log=weights["A_log"], D="D")


PEERS = {
    "mamba": {"mambapy": mambapy},
    "lstm": {"nn.LSTM": partial(torch_nn, torch.nn.LSTM, "ifgo")},
    "gru": {"nn.GRU": partial(torch_nn, torch.nn.GRU, "rzn")},
    "trnn": {"torchrecurrent": torchrecurrent_trnn},
    "tlstm": _torchrecurrent("TLSTM", "Wz Wf Wo", "Vz Vf Vo", "bz bf bo"),
    "tgru": _torchrecurrent("TGRU", "Wz Wf Wo", "Vz Vf Vo", "bz bf bo"),
    "sru": {"sru": sru},
    "mingru_positive": {"minGRU-pytorch": mingru},
    "mgu": _torchrecurrent("MGU", "Wf Wn", "Uf Un", "bf bn"),
    "janet": _torchrecurrent("JANET", "Wf Wn", "Uf Un", "bf bn", beta=torch.tensor(1.0)),
    "ugrnn": _torchrecurrent("UGRNN", "Wn Wz", "Un Uz", "bn bz"),
    "ran": _torchrecurrent("RAN", "Wn Wi Wf", "Ui Uf", "bi bf"),
    "multiplicative_lstm": {"torchrecurrent": torchrecurrent_multiplicative},
}
