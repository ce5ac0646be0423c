"""Noise and locked dropout."""

from itertools import combinations

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import stqla
from tests.nn.zoo import close, gradients, loss

NOISY = """
cell Noisy(x: H) -> h: H, u: scalar, spike: H
  param s: H = uniform(0.5, 1)
  h = h[t-1] / 2 + normal(x, s)
  u: scalar = uniform(2, 5)
  spike = bernoulli(0.25 + 0 * x)
"""
LOCKED = """
cell Locked(x: H) -> y: H
  y = locked_dropout(x, 0.25)
"""


def build(text, width=4, **options):
    return stqla.compile(stqla.parse(text), width, **{"dtype": torch.float64, **options})


def seeded(run, *arguments, **options):
    torch.manual_seed(1)
    return run(*arguments, **options)


def innovations(rnn, x, h):
    """The standard normal draws that gave `h`."""
    return (h - torch.cat([torch.zeros_like(h[:1]), h[:-1]]) / 2 - x) / rnn.l0.s


@pytest.fixture(scope="module", autouse=True)
def kernels_stay_loaded():
    yield build(NOISY), build(LOCKED, 64)


@pytest.mark.parametrize("training", [False, True])
def test_noise_has_its_distribution_at_every_step_row_and_coordinate(training):
    rnn, x = build(NOISY).train(training), torch.randn(200, 50, 4).double()
    (h, u, spike), _ = rnn(x)
    z = innovations(rnn, x, h).detach()
    assert z.unique().numel() == z.numel()
    assert abs(z.mean()) < 0.02 and abs(z.std() - 1) < 0.02
    assert 2 <= u.min() < 2.01 and 4.99 < u.max() < 5 and abs(u.mean() - 3.5) < 0.03
    assert spike.unique().tolist() == [0, 1] and abs(spike.mean() - 0.25) < 0.01
    assert not torch.equal(rnn(x)[0][0], h)


def test_a_seed_fixes_the_noise_on_every_path_and_gradients_pass_through_it():
    rnn, plain = build(NOISY), build(NOISY, backend="reference")
    plain.load_state_dict(rnn.state_dict())
    x = torch.randn(6, 2, 4).double().requires_grad_()
    found = seeded(rnn, x)[0]
    close(seeded(plain, x)[0], found)

    h, hs = 0, []
    for x_t, z_t in zip(x, innovations(rnn, x, found[0]).detach(), strict=True):
        hs.append(h := h / 2 + x_t + rnn.l0.s * z_t)
    expected = gradients(loss(hs), rnn, x)
    close(gradients(loss(found[0]), rnn, x), expected)
    for reentrant in (False, True):
        rnn.zero_grad()
        h = seeded(checkpoint, lambda x: rnn(x)[0][0], x, use_reentrant=reentrant)
        loss(h).backward()
        close(rnn.l0.s.grad, expected[0])


def test_layers_and_directions_draw_apart():
    text = "cell C(x: X) -> y: H\n y = normal(0 * sum(x), 1)"
    rnn = stqla.compile(stqla.parse(text), 3, 4, num_layers=2, bidirectional=True)
    drawn = torch.stack([*rnn.trace(torch.zeros(5, 2, 3)).values()])
    assert drawn.unique().numel() == 4 * 5 * 2 * 4


def test_a_locked_mask_lasts_across_steps_and_chunks():
    rnn, x = build(LOCKED, 64), torch.ones(6, 20, 64).double().requires_grad_()
    whole, final = seeded(rnn, x)
    assert torch.equal(whole, whole[:1].expand_as(whole)) and len(whole[0].unique(dim=0)) == 20
    assert whole.unique().tolist() == [0, 1 / 0.75] and abs(whole.mean() - 1) < 0.05
    close(torch.autograd.grad(whole.sum(), x)[0], whole)
    assert torch.equal(final["l0.y._mask"], (whole[0] > 0).double() * 2 - 1)

    head, state = seeded(rnn, x[:3], rnn.initial_state(20))
    middle, state = rnn.step(x[3], state)
    tail, state = rnn(x[4:], state)
    close((torch.cat([head, middle[None], tail]), state), (whole, final))
    row = {key: entry[7] for key, entry in state.items()}
    close(rnn(x[:, 7], row), (whole[:, 7], row))


def test_eval_drops_nothing_and_leaves_no_mask():
    rnn, x = build(LOCKED, 64), torch.ones(3, 2, 64).double()
    _, state = rnn(x)
    y, state = rnn.eval()(x, state)
    close((y, state), (x, rnn.initial_state(2)))
    assert not rnn.train()(x, state)[0].all()


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_each_segment_has_its_own_mask_in_both_directions(backend):
    options = {"bidirectional": True, "batch_first": True, "backend": backend}
    rnn, x = build(LOCKED, 64, **options), torch.ones(3, 7, 64).double()
    before, state = rnn(x)
    reset = torch.zeros(3, 7, dtype=torch.bool)
    reset[0, 2] = reset[0, 3] = reset[1, 0] = reset[1, 6] = reset[2, 0] = True
    y, final = rnn(x, state, [7, 5, 0], reset)

    segments = y[0, :2], y[0, 2:3], y[0, 3:], y[1, :5]
    assert all(torch.equal(each, each[:1].expand_as(each)) for each in segments)
    masks = [half for each in segments for half in each[0].chunk(2)]
    assert not any(torch.equal(a, b) for a, b in combinations(masks, 2))
    # Each direction starts with the state's mask, unless a reset comes first.
    close((y[0, 0, :64], y[0, 6, 64:]), before[0, 0].chunk(2))
    assert not torch.equal(y[1, 0, :64], before[1, 0, :64])
    assert torch.equal(final["l0.y._mask"][:2] > 0, y[[0, 1], [6, 4], :64] > 0)
    assert torch.equal(final["l0_reverse.y._mask"][:2] > 0, y[:2, 0, 64:] > 0)
    assert all(torch.equal(final[key][2], state[key][2]) for key in state)


def test_masks_are_drawn_for_sequences_and_not_for_steps():
    rnn, reset = build(LOCKED, 64, backend="reference"), torch.zeros(50, 2, dtype=torch.bool)
    reset[1, 0] = True

    def next_draw(time):
        seeded(rnn, torch.ones(time, 2, 64).double(), reset=reset[:time])
        return torch.rand(1)

    assert next_draw(50) == next_draw(2)


def test_a_wrong_mask_is_named():
    with pytest.raises(ValueError, match=r"state 'l0.y._mask' to have shape \(2, 64\)"):
        build(LOCKED, 64)(torch.ones(3, 2, 64).double(), {"l0.y._mask": torch.ones(3, 64)})


@pytest.mark.slow
@pytest.mark.parametrize("capture", ["compile", "export", "strict export", "vmap"])
def test_captured_graphs_draw_afresh(capture):
    text = "cell C(x: H) -> y: H, z: H\n y = locked_dropout(x, 0.5)\n z = normal(x, 1)"
    rnn, x = build(text, 64), torch.ones(4, 2, 64).double()
    reset = (torch.arange(4) == 2).unsqueeze(1).repeat(1, 2)
    if capture == "compile":
        run = torch.compile(rnn, fullgraph=True, backend="aot_eager")
    elif capture == "vmap":
        run = torch.vmap(
            lambda x, reset: rnn(x, reset=reset), 1, out_dims=(1, 0), randomness="different"
        )
    else:
        program = torch.export.export(rnn, (x,), {"reset": reset}, strict=capture != "export")
        run = program.module()
    call = (lambda: run(x, reset)) if capture == "vmap" else (lambda: run(x, reset=reset))
    (y, z), state = seeded(call)
    assert torch.equal(y[0], y[1]) and torch.equal(y[2], y[3]) and not torch.equal(y[1], y[2])
    assert torch.equal(state["l0.y._mask"] > 0, y[3] > 0) and z.unique().numel() == z.numel()
    assert not any(map(torch.equal, call()[0], (y, z)))
    close(seeded(call)[0], (y, z))
    torch.compiler.reset()
