"""Calls under autocast, transforms and the profiler, and with a state of the wrong form."""

import re

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence

import stqla
from tests.nn.zoo import build, close, inputs


@pytest.mark.parametrize(
    ("given", "autocast"), [(torch.float16, torch.bfloat16), (torch.bfloat16, torch.float16)]
)
def test_packed_data_may_have_another_half_precision_than_autocast(given, autocast):
    rnn = build("tlstm", dtype=torch.float32, backend="reference")
    rows = [inputs(rnn, steps).to(given) for steps in (2, 4)]
    packed = pack_sequence(rows, enforce_sorted=False)
    padded, lengths = pad_packed_sequence(packed)
    with torch.autocast("cpu", dtype=autocast):
        found, expected = rnn(packed)[0], rnn(padded, lengths=lengths)[0]
    close(pad_packed_sequence(found)[0], expected)


@pytest.mark.filterwarnings("error:.*batching rule")
def test_packed_data_may_be_mapped_and_differentiated():
    rnn = build("tlstm", backend="reference")
    packed = pack_sequence([inputs(rnn, steps) for steps in (2, 3)], enforce_sorted=False)

    def run(data):
        return rnn(packed._replace(data=data))[0].data

    many = inputs(rnn, 2, 5)
    close(torch.func.vmap(run)(many), torch.stack([*map(run, many)]))
    assert torch.autograd.gradcheck(run, many[0].requires_grad_(), fast_mode=True)


@pytest.mark.slow
def test_the_profiler_names_the_module_and_its_layers_in_a_step(tmp_path):
    rnn = build("tlstm", num_layers=2)
    x = inputs(rnn, 2)
    rnn.step(x)
    with torch.profiler.profile(with_stack=True) as profile:
        rnn.step(x)
    profile.export_chrome_trace(str(path := tmp_path / "trace.json"))
    named = re.findall(r"nn\.Module: (\w+)", path.read_text())
    assert sorted(named) == ["Layer_0", "Layer_1", "Recurrent_0"]


def test_a_wrong_pair_of_states_is_described_by_its_items():
    rnn = stqla.from_torch(torch.nn.LSTM(3, 5))
    with pytest.raises(TypeError, match=r"\(h, c\), but got a tuple \(Tensor, NoneType\)"):
        rnn(torch.zeros(4, 3), (torch.zeros(1, 5), None))
