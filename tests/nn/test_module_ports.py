"""Inputs by name, and `flatten=False`."""

import pickle

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import stqla
from tests.nn.zoo import close, cut, gradients, loss

HEADS = """
cell Heads(q: (G, K), v: (G, V), g: scalar, w: (G, V) static) -> o: (G, V), n: scalar
  size G = 2
  size K = 3
  size V = 4
  S: (G, K, V) = sigmoid(g) * S[t-1] + outer(q, v)
  o = w * sum(S * q, K)
  n = sum(o, G, V)
"""


def build(**options):
    return stqla.compile(stqla.parse(HEADS), **{"flatten": False, **options})


def data():
    """Batch first. The heads of `q` come before time in memory, as in attention."""
    q, v = torch.randn(3, 2, 5, 3).transpose(1, 2), torch.randn(3, 5, 4, 2).mT
    return [x.double().requires_grad_() for x in (q, v, torch.randn(3, 5), torch.randn(3, 2, 4))]


def heads(q, v, g, w):
    S, os, states = 0, [], []
    for t in range(q.shape[1]):
        S = g[:, t, None, None, None].sigmoid() * S + q[:, t, :, :, None] * v[:, t, :, None]
        os.append(w * torch.einsum("bgkv,bgk->bgv", S, q[:, t]))
        states.append(S)
    return torch.stack(os, 1), torch.stack(os, 1).sum((2, 3)), torch.stack(states, 1)


def test_tensors_keep_their_axes():
    rnn, (q, v, g, w) = build(batch_first=True), (xs := data())
    (o, n, _), found = heads(*xs), rnn({"w": w, "g": g, "q": q, "v": v})[0]
    close(found, (o, n))
    close(gradients(loss(found), rnn, xs), gradients(loss(o, n), rnn, xs))


def test_in_every_kind_of_call():
    rnn, (q, v, g, w) = build(batch_first=True, backend="reference"), (xs := data())
    o, n, S = heads(*xs)
    close(rnn.trace(xs), {"l0.S": S, "l0.o": o, "l0.n": n})
    close(rnn(cut(xs, 1))[0], (o[1], n[1]))
    close(rnn.step((q[:, 0], v[:, 0], g[:, 0], w))[0], (o[:, 0], n[:, 0]))
    close(rnn.step((q[1, 0], v[1, 0], g[1, 0], w[1]))[0], (o[1, 0], n[1, 0]))
    reset = (torch.arange(5) == 2).expand(3, 5)
    close(rnn(xs, reset=reset)[0][0][:, 2:], heads(q[:, 2:], v[:, 2:], g[:, 2:], w)[0])

    packed = [pack_padded_sequence(x, [2, 5, 3], True, enforce_sorted=False) for x in (q, v, g)]
    found = [pad_packed_sequence(y, batch_first=True)[0] for y in rnn((*packed, w))[0]]
    close(found, [*rnn(xs, lengths=[2, 5, 3])[0]])
    close(found[0][2, :3], o[2, :3])


def test_two_directions_join_on_the_first_axis():
    rnn, (q, v, g, w) = build(batch_first=True, bidirectional=True, backend="reference"), data()
    ahead, back = heads(q, v, g, w), heads(q.flip(1), v.flip(1), g.flip(1), w)
    o, n = rnn((q, v, g, w))[0]
    close(o, torch.cat([ahead[0], back[0].flip(1)], 2))
    close(n, torch.stack([ahead[1], back[1].flip(1)], 2))


def test_what_is_contiguous_in_its_axes_is_not_copied():
    rnn, seen = build(backend="reference"), []
    rnn.l0.register_forward_pre_hook(lambda _, arguments: seen.extend(arguments[0]))
    q, v = torch.randn(5, 3, 14).split([6, 8], 2)
    xs = q.view(5, 3, 2, 3), v.view(5, 3, 2, 4), torch.randn(3, 5).T, torch.randn(3, 2, 4)
    rnn(xs)
    assert [x.data_ptr() for x in seen] == [x.data_ptr() for x in xs]


def test_the_choice_is_pickled_and_earlier_modules_flatten():
    rnn = build()
    assert not pickle.loads(pickle.dumps(rnn)).flatten and "flatten=False" in repr(rnn)
    del rnn.flatten
    assert pickle.loads(pickle.dumps(rnn)).flatten


def test_wrong_names_and_shapes():
    rnn, (q, v, g, w) = build(batch_first=True), data()
    for x, message in [
        ({"q": q, "w": w}, r"each input \(q, v, g, w\), but got no v, g"),
        ({"q": q, "v": v, "g": g, "w": w, 3: w}, "no input 3: its inputs are q, v, g, w"),
        ((q.mT, v, g, w), r"input q to have shape \(3, 5, 2, 3\), but got \(3, 5, 3, 2\)"),
        ((q.flatten(2), v, g, w), r"input q to have a shape that ends in \(2, 3\)"),
        ((q, v, g[..., None], w), r"input g to have shape \(3, 5\)"),
        ((q, v, g, v), r"input w to have shape \(3, 2, 4\)"),
        ((g, v, g, w), r"shape \(batch, time, G, K\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            rnn(x)
    with pytest.raises(TypeError, match="input v to be a tensor"):
        rnn({"q": q, "v": None, "g": g, "w": w})


@pytest.mark.slow
def test_they_compile_and_export():
    rnn, xs = build(batch_first=True), data()
    named, expected = dict(zip("qvgw", xs, strict=True)), heads(*xs)[:2]
    close(torch.compile(rnn, fullgraph=True, backend="aot_eager")(named)[0], expected)
    close(torch.export.export(rnn, (named,)).module()(named)[0], expected)
    torch.compiler.reset()
