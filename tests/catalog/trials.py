"""Catalog cells with weights and data on which a slip would show."""

import torch

import stqla
from benchmarks.peers import AUTHORS
from benchmarks.trials import make_realistic
from stqla.measure import Trial

# The cells that are laid out as their authors have them, and the block to put them in.
PORTED = (*AUTHORS, "kalman", "residual")
# Several heads, and spaces of different sizes wherever the cell lets them differ.
SIZES = {
    "slstm": {"G": 2},
    "gated_deltanet": {"G": 2, "R": 2, "K": 3, "V": 5},
    "kda": {"G": 2, "K": 3},
    "deltaproduct": {"G": 2, "N": 3, "K": 4, "V": 5},
    "rwkv7": {"G": 2, "K": 3, "R": 4, "Q": 7},
    "ttt_linear": {"G": 2, "K": 5},
    "mamba2_grouped": {"G": 2, "R": 3, "P": 2, "N": 5},
    "s4d": {"N": 3},
    "cfc": {"B": 7},
    "ealstm": {"S": 4},
    "allpole": {"P": 4},
    "biquad": {"S": 3},
}
# Their kernels take seconds to compile, so only the slow tests run them.
HEAVY = ("hbv", "kalman", "ltc")
HEAVY += ("deltaproduct", "kda", "mamba2_grouped", "rwkv7", "ttt_linear", "xlstm")


def nudged_trial(name, shape, sizes=None, **options):
    """Its weights are moved a little, since equal initial values would hide a swap."""
    trial = Trial(stqla.load(name), shape, sizes, **options)
    with torch.no_grad():
        for weight in trial.rnn.parameters():
            weight += 0.1 * torch.randn_like(weight)
    return make_realistic(name, trial)
