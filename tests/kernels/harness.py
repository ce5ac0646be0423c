"""Holds a layer's values and gradients on the kernels against the reference loop's, in float64."""

import torch

from stqla import compiler
from stqla.runtime.dispatch import run_layer
from stqla.runtime.precision import uniform_precision
from stqla.runtime.reference import state_dtype
from stqla.runtime.routine import Mode, routine_for
from stqla.schedule.signature import Role

# Of the error, as a share of a tensor's largest entry.
TOLERANCE = {torch.float64: 1e-11, torch.float32: 3e-5, torch.float16: 1e-2, torch.bfloat16: 6e-2}


class Subject:
    """One layer, called with a list of tensors: inputs, resets, lengths, parameters and states."""

    def __init__(self, cell, input_size, hidden_size, sizes=None, **options):
        self.cell, self.mode = cell, Mode(**options)
        self.routine = routine_for(cell, cell.bind(input_size, hidden_size, sizes))

    def variant(self, dtype=torch.float32):
        return self.routine.variant(self.mode, uniform_precision(self.cell, dtype))

    def source(self, target, dtype):
        return compiler.source(self.variant(dtype).program, target)

    def arguments(self, steps, batch, dtype):
        """Random ones, small enough to keep most loops from blowing up."""

        def draw(port):
            if port.role is Role.LENGTHS:
                return torch.randint(steps + 1, (batch,))
            if port.dtype == "bool":
                return torch.rand(steps, batch) < 0.2
            if port.role is Role.SEQUENCE:
                return torch.randn(steps, batch, *port.shape).to(dtype)
            if port.role is Role.STATE:
                return (torch.rand(batch, *port.shape) * 0.5 + 0.1).to(state_dtype(dtype))
            if self.cell.params[port.name].source is None:
                return (torch.rand(port.shape) * 0.6 + 0.1).to(state_dtype(dtype))
            return (torch.randn(port.shape) * 0.4 / port.shape[-1] ** 0.5).to(dtype)

        ports = self.variant().signature.reads
        ages = [p for p in ports if p.role is Role.SEQUENCE and not p.shape and p.dtype != "bool"]
        return [draw(port) for port in ports if port not in ages]

    def __call__(self, tensors, reverse=False):
        """The outputs and the final states."""
        return list(run_layer(self.routine, tensors, self.mode._replace(reverse=reverse)))

    def exact(self, tensors, reverse=False):
        tensors = [t if t is None or not t.is_floating_point() else t.double() for t in tensors]
        return run_layer(self.routine, tensors, self.mode._replace(reverse=reverse, kernels=False))


def leaves(tensors, wanted=None):
    """Aliases, of which the wanted ones, or else all that can, need a gradient."""
    return [
        t.detach().requires_grad_(t.is_floating_point() and (wanted is None or i in wanted))
        for i, t in enumerate(tensors)
    ]


def backpropagate(results, tensors, seeds):
    pairs = [(y, seed.to(y)) for y, seed in zip(results, seeds, strict=True) if y.requires_grad]
    sources = [t for t in tensors if t.requires_grad]
    if not pairs:
        return [torch.zeros_like(t) for t in sources]
    ys, gs = zip(*pairs, strict=True)
    return torch.autograd.grad(ys, sources, gs, materialize_grads=True)


def assert_close(got, expected, dtype, what):
    assert got.shape == expected.shape, what
    assert expected.isfinite().all(), f"the reference's {what} is not finite"
    error = (got.double().cpu() - expected).abs().max().item()
    assert error <= TOLERANCE[dtype] * max(expected.abs().max().item(), 1), f"{what}: {error}"


def compare(
    subject,
    steps,
    batch,
    dtype=torch.float64,
    reverse=False,
    wanted=None,
    arguments=None,
    device="cpu",
):
    arguments = arguments or subject.arguments(steps, batch, dtype)
    exact = leaves([t.double() if t.is_floating_point() else t for t in arguments], wanted)
    expected = subject.exact(exact, reverse)
    given = leaves([t.to(device) for t in arguments], wanted)
    for save in (False, True):
        with torch.set_grad_enabled(save):
            got = subject(given, reverse)
        for i, pair in enumerate(zip(got, expected, strict=True)):
            assert_close(*pair, dtype, f"result {i}")

    seeds = [torch.randn(result.shape).to(result) for result in got]
    gradients = backpropagate(got, given, seeds), backpropagate(expected, exact, seeds)
    for i, pair in enumerate(zip(*gradients, strict=True)):
        assert_close(*pair, dtype, f"gradient {i}")
