"""A chunk equals its steps."""

import pytest
import torch

import stqla
from stqla.compiler import step_program
from stqla.runtime import reference
from stqla.step.chunk import chunk
from stqla.step.lower import Lowering, Options, Precision
from stqla.step.program import Program
from stqla.step.value import Value, count
from stqla.step.verify import verify

HEAD = """cell C(x: G, q: (G, K), k: (G, K), p: (G, K), a: (G, K), v: (G, V), g: G, b: G) -> y: (G, V)
    size G = 2
    size K = 3
    size V = 4
"""
READ = "\ny = dot(S, q, K)"
MEMORIES = {
    "plain": "S = S[t-1] + outer(k, v)" + READ,
    "scalar gate": "S = g * S[t-1] + outer(k, v)" + READ,
    "key gate": "S = a * S[t-1] + outer(k, v)\ny = dot(S[t-1], q, K) + sum(S, K)",
    "value gate": "S = tanh(v) * S[t-1] + outer(k, v)" + READ,
    "gated delta": "o = g * S[t-1]\nS = o + outer(k, b * (v - dot(o, k, K)))" + READ,
    "distributed": "S = S[t-1] - b * outer(k, sum(S[t-1] * k, K)) + outer(b * k, v) / 2" + READ,
    "diagonal plus rank one": "S = a * S[t-1] - outer(p, dot(S[t-1], k, K)) + outer(k, v)" + READ,
    "two reflections": "M = g * S[t-1] + outer(k, b * (v - dot(g * S[t-1], k, K)))\n"
    "S = M + outer(p, v * v - dot(M, p, K))" + READ,
    "gradient": "e = dot(S[t-1], k, K) - v\nS: (G, K, V) = S[t-1] - b * grad(e ** 2, S[t-1])\n"
    "y = e + dot(S, q, K)",
}


def run_both(body, size, **options):
    cell = stqla.parse(HEAD + body)
    lowering = Lowering(
        cell, cell.bind(2, None), Options(**options), Precision("f64", "f64", "f64")
    )
    program = step_program(lowering)
    [state] = program.states
    found = chunk(program, state, size)
    verify(found.program)

    steps, batch = 3 * size, 2
    tensors = [
        torch.randn(steps, batch, count(v.axes), dtype=torch.float64) for v in program.inputs
    ]
    for place, value in enumerate(program.inputs):
        if value.label.role == "reset":
            tensors[place] = torch.rand(steps, batch, 1) < 0.2
        elif value.label.role == "live":
            tensors[place] = torch.tensor([steps - 2, size + 1])
    start = torch.randn(batch, *(axis.size for axis in state.axes), dtype=torch.float64)
    ports = {str(place): value for place, value in enumerate([*found.inputs, *found.outputs])}
    ports = {name: Value.m.cast(value, "f64") for name, value in ports.items()}
    exposed = Program("f64", program.inputs, (), ports, program.states)
    stepped = reference.run(exposed, [*tensors, start], False)

    def in_chunks(sequence):
        return sequence.unflatten(0, (-1, size)).transpose(1, 2).flatten(2)

    given = [in_chunks(each) for each in stepped[: len(found.inputs)]]
    *outputs, final = reference.run(found.program, [*given, start], False)
    return [*outputs, final], [*map(in_chunks, stepped[len(found.inputs) : -1]), stepped[-1]]


@pytest.mark.parametrize("options", [{}, {"reset": True, "lengths": True}], ids=["", "flags"])
@pytest.mark.parametrize("name", MEMORIES)
def test_a_chunk_equals_its_steps(name, options):
    torch.testing.assert_close(*run_both(MEMORIES[name], 4, **options))
