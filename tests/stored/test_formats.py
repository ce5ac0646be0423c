"""What this release stores names only public things, and says which format it is."""

import json
import pickle
import pickletools

import pytest
import torch

import stqla
from stqla.nn import stored


class Doubled(stqla.Recurrent):
    def forward(self, *arguments):
        return 2 * super().forward(*arguments)[0]


def test_a_pickle_names_one_function_of_ours():
    modules = [stqla.compile("mamba", 3, 4, num_layers=2), stqla.from_torch(torch.nn.LSTM(3, 4))]
    for module in modules:
        module.step(torch.zeros(2, 3))
    instructions = pickletools.genops(pickle.dumps(modules, protocol=2))
    names = {name for op, name, _ in instructions if op.name == "GLOBAL"}
    assert {name for name in names if "stqla" in name} == {"stqla unpickle"}


def test_a_subclass_and_its_attributes_come_back():
    rnn, x = Doubled("trnn", 3, 4, bidirectional=True), torch.randn(5, 2, 3)
    rnn.note = rnn.l0.note = "mine"
    again = pickle.loads(pickle.dumps(rnn))
    assert (type(again), again.note, again.l0.note) == (Doubled, "mine", "mine")
    assert torch.equal(again(x), rnn(x))


def test_later_formats_are_refused_by_name(monkeypatch):
    rnn = stqla.compile("trnn", 3, 4)
    with monkeypatch.context() as patch:
        patch.setattr(stored, "FORMAT", 3)
        data = pickle.dumps(rnn)
    with pytest.raises(ValueError, match="format 3, so it needs a later stqla"):
        pickle.loads(data)
    with pytest.raises(ValueError, match="format 3, so it needs a later stqla"):
        torch.ops.stqla.forward([torch.zeros(1, 1, 3)], json.dumps({"format": 3}), False, False)


def test_the_op_takes_the_parameters_as_declared_and_the_state_as_it_is_keyed():
    rnn, x = stqla.compile("mamba", 3, 4), torch.randn(5, 2, 3)
    nodes = torch.export.export(rnn, (x,)).graph.nodes
    (key,) = [node.args[1] for node in nodes if node.target == torch.ops.stqla.forward.default]
    state = {name: torch.rand_like(entry) for name, entry in rnn.initial_state(2).items()}
    y, *finals, _ = torch.ops.stqla.forward(
        [x, *rnn.parameters(), *state.values()], key, False, False
    )
    torch.testing.assert_close((y, dict(zip(state, finals, strict=True))), rnn(x, state))


def test_a_copy_keeps_attributes_with_the_names_that_format_1_used():
    rnn = stqla.compile("tlstm", 3, 4)
    rnn._widths, rnn.l0._entries = [3, 4], "mine"
    copied = pickle.loads(pickle.dumps(rnn))
    assert (copied._widths, copied.l0._entries) == ([3, 4], "mine")
