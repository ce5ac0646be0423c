"""Tensors whose memory is not what their shapes say are refused, however warm the call."""

import pytest
import torch
from torch import nn

import stqla


def module(warm):
    rnn, x = stqla.compile("rnn", 4, 4), torch.randn(3, 2, 4)
    rnn.l0._routine._calls.clear()
    for _ in range(warm):
        rnn(x, {"l0.h": torch.zeros(2, 4)})
    return rnn, x, next(name for name, p in rnn.l0.named_parameters() if p.dim() == 2)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("warm", [0, 2])
def test_a_nested_weight_is_refused(warm):
    rnn, x, name = module(warm)
    setattr(rnn.l0, name, nn.Parameter(torch.nested.nested_tensor([*torch.ones(4, 4)])))
    with pytest.raises(ValueError, match=rf"l0\.{name}.* to be a dense tensor"):
        rnn(x, {"l0.h": torch.zeros(2, 4)})


@pytest.mark.parametrize("warm", [0, 2])
@pytest.mark.parametrize("offset", [0, 1000])
@pytest.mark.parametrize("freed", ["weight", "input", "state"])
def test_a_tensor_whose_storage_was_freed_is_refused(warm, offset, freed):
    rnn, x, name = module(warm)
    h = torch.zeros(2, 4)
    tensor = {"weight": getattr(rnn.l0, name), "input": x, "state": h}[freed]
    tensor.data = torch.zeros(offset + tensor.numel())[offset:].view(tensor.shape)
    tensor.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"to have a storage of \d+ bytes, but it has 0"):
        rnn(x, {"l0.h": h})


def test_a_storage_that_was_cut_short_is_refused():
    rnn, x, name = module(0)
    getattr(rnn.l0, name).untyped_storage().resize_(60)
    with pytest.raises(ValueError, match=f"{name} to have a storage of 64 bytes, but it has 60"):
        rnn(x)


def test_backward_refuses_a_weight_that_was_freed_after_forward():
    rnn, x, name = module(0)
    y, _ = rnn(x.requires_grad_())
    getattr(rnn.l0, name).untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=f"{name} to have a storage"):
        y.sum().backward()
