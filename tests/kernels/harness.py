"""Holds an engine's values and gradients against the reference loop's, in float64."""

import torch

from stqla.runtime import reference
from stqla.runtime.engine import Engine
from stqla.step.lower import LIVE, RESET, Options, lower

# Of the error, as a share of a tensor's largest entry.
TOLERANCE = {torch.float64: 1e-11, torch.float32: 3e-5, torch.float16: 1e-2, torch.bfloat16: 6e-2}


def engine_for(cell, input_size, hidden_size, sizes=None, **options):
    return Engine(
        lower(cell, cell.bind(input_size, hidden_size, sizes), Options(**options)).program
    )


def random_arguments(program, steps, batch, dtype):
    """Inputs, weights and states, small enough to keep most loops from blowing up."""
    count, wide = program.m.count, reference.state_dtype(dtype)

    def sequence(value):
        if value.data == RESET:
            return torch.rand(steps, batch, 1) < 0.2
        if value.data == LIVE:
            return torch.arange(steps).view(-1, 1, 1) < torch.randint(steps + 1, (batch, 1))
        return torch.randn(steps, batch, count(value.axes))

    def weight(value):
        if value.op != "matrix":
            return (torch.rand(reference.shape_of(value)) * 0.6 + 0.1).to(wide)
        matrix = value.data
        shape = (count(matrix.per),) * bool(matrix.per) + (
            count(matrix.target),
            count(matrix.source),
        )
        return (torch.randn(shape) * 0.4 / shape[-1] ** 0.5).to(dtype)

    return (
        [sequence(value).to(dtype) for value in program.inputs],
        [weight(value) for value in program.weights],
        [(torch.rand(batch, *reference.shape_of(p)) * 0.5 + 0.1).to(wide) for p in program.states],
    )


def assert_close(got, expected, dtype, what):
    assert got.shape == expected.shape, what
    assert expected.isfinite().all(), f"the reference's {what} is not finite"
    error = (got.double().cpu() - expected).abs().max().item()
    assert error <= TOLERANCE[dtype] * max(expected.abs().max().item(), 1), f"{what}: {error}"


def compare(
    engine,
    steps,
    batch,
    dtype=torch.float64,
    reverse=False,
    wanted=None,
    arguments=None,
    device="cpu",
):
    program = engine.program
    inputs, weights, states = arguments or random_arguments(program, steps, batch, dtype)
    exact = [[t.double().clone().requires_grad_() for t in ts] for ts in (inputs, weights, states)]
    leaves = [tensor for tensors in exact for tensor in tensors]
    sources = [*program.inputs, *program.weights, *program.states]
    wanted = wanted or tuple(not str(value.data).startswith("#") for value in sources)
    outputs, finals = reference.run(program, *exact, reverse)

    inputs, weights, states = ([t.to(device) for t in ts] for ts in (inputs, weights, states))
    for save in (False, True):
        got_outputs, got_finals, saved = engine.forward(inputs, weights, states, reverse, save)
        for i, pair in enumerate(zip(got_outputs + got_finals, outputs + finals, strict=True)):
            assert_close(*pair, dtype, f"result {i}")

    seeds = [torch.randn(result.shape).to(result) for result in got_outputs + got_finals]
    pairs = zip(outputs + finals, seeds, strict=True)
    loss = sum((y * seed.cpu()).sum() for y, seed in pairs) + 0 * leaves[0].sum()
    expected = torch.autograd.grad(loss, leaves, materialize_grads=True)
    n = len(outputs)
    got = engine.backward(inputs, weights, saved, seeds[:n], seeds[n:], reverse, wanted)
    for source, wants, *pair in zip(sources, wanted, got, expected, strict=True):
        if wants:
            assert_close(*pair, dtype, f"gradient of {source}")
        else:
            assert pair[0] is None
