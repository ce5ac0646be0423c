"""A chunk equals its steps, and so does its adjoint.

All numbers are small multiples of a power of two, so float64 rounds nothing, and results are equal.
"""

import pytest
import torch

import stqla
from stqla.runtime.reference import evaluate, shape_of
from stqla.step.chunk import Chunked, adjoint_of, chunk
from stqla.step.ports import choose
from stqla.step.program import rebuild
from stqla.step.value import stand_in
from stqla.step.verify import verify
from tests.compiler.memories import MEMORIES, READ, all_slow_but, cell_of, program_of, random_memory

FLAGS = {"reset": True, "lengths": True}
EXACT_BELOW = 2**32  # which leaves bits for the halves
CATALOG = {  # a chunk's products, without flags and with, and whether its gate has the key axis
    "gla": (5, 5, True),
    "deltanet": (7, 8, False),
    "mamba2": (4, 5, False),
    "mlstm": (4, 5, False),
    "gated_deltanet": (7, 8, False),
    "kda": (8, 8, True),
    "rwkv7": (13, 13, True),
    "deltaproduct": (18, 20, False),
    "mamba2_grouped": (4, 5, False),
    "xlstm": (4, 5, False),
}


def chunks_of(program, size=3, ragged=False):
    """The program, and its one loop in chunks."""
    program, choices = choose(program, lambda *loop: chunk(*loop, size, ragged=ragged))
    found = [each for each in choices.values() if isinstance(each, Chunked)]
    assert len(found) == 1, choices
    verify(found[0].program), verify(found[0].resumed)
    return program, found[0]


def small(value):
    """Gates are 0, negative and above 1 among the rest."""
    choices = torch.tensor([-1, -1, 0, 1, 1, 1, 2], dtype=torch.float64)
    return choices[torch.randint(len(choices), shape_of(value))]


def take_steps(program, chunked, inputs, state, steps):
    """The reads at each step, and the last state."""
    leaves = {value: stand_in("input", "given", value) for value in chunked.inputs}
    new = program.mapped(lambda value, args: leaves.get(value) or rebuild(value, args))
    results, reads = [new[v] for v in (*chunked.outputs, program.states[chunked.state])], []
    for step in range(steps):
        now = [x if chunked.is_fixed(at) else x[step] for at, x in enumerate(inputs)]
        known = dict(zip(leaves.values(), now, strict=True))
        *found, state = evaluate(results, known | {chunked.state: state}, None)
        reads.append(found)
    return [*map(torch.stack, zip(*reads, strict=True))], state


def assert_equal(got, expected):
    assert all(each.abs().max() < EXACT_BELOW for each in expected)
    torch.testing.assert_close(list(got), list(expected), rtol=0, atol=0)


def check(body, size=3, padding=0, **options):
    program, chunked = chunks_of(program_of(cell_of(body), **options), size, ragged=padding > 0)
    forward, state, steps = chunked.program, chunked.state, size - padding
    inputs = [small(value).requires_grad_() for value in forward.inputs[: len(chunked.inputs)]]
    within = [torch.arange(size) < steps] * (padding > 0)
    start = small(state).requires_grad_()
    reads, last = take_steps(program, chunked, inputs, start, steps)

    known = dict(zip((state, *forward.inputs), (start, *inputs, *within), strict=True))
    *outputs, final = evaluate([*forward.outputs.values(), forward.states[state]], known, None)
    assert_equal([*(each[:steps] for each in outputs), final], [*reads, last])

    *seeds, carried = map(small, [*forward.outputs.values(), state])
    for seed in seeds:
        seed[steps:] = 0
    loss = sum((seed[:steps] * read).sum() for seed, read in zip(seeds, reads, strict=True))
    loss = loss + (carried * last).sum()
    expected = torch.autograd.grad(loss, [*inputs, start], materialize_grads=True)

    adjoint = verify(adjoint_of(chunked.resumed, range(len(seeds)), range(len(inputs)), True))
    saved = [outputs[chunked.outputs.index(read)] for read in chunked.looped]
    (past,) = set(adjoint.states) - adjoint.replayed
    known = dict(zip(adjoint.inputs, [*inputs, *within, *saved, *seeds], strict=True))
    known |= {state: start, past: carried}
    assert_equal(evaluate([*adjoint.outputs.values(), adjoint.states[past]], known, None), expected)
    assert not any(value.op == "substitute" for value in adjoint.values)


@pytest.mark.parametrize("name", MEMORIES)
def test_a_chunk_equals_its_steps(name):
    torch.manual_seed(0)
    check(MEMORIES[name])


@pytest.mark.parametrize(
    "name", all_slow_but(MEMORIES, "key gate", "matrix to start from", "mini-batch")
)
def test_so_does_a_last_chunk_with_lengths_and_resets(name):
    torch.manual_seed(0)
    check(MEMORIES[name], 4, padding=1, **FLAGS)


@pytest.mark.parametrize(
    "seeds", [range(4), pytest.param(range(4, 250), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_random_memories_equal_their_steps(seeds):
    for seed in seeds:
        torch.manual_seed(seed)
        size, flags = 1 + seed % 4, FLAGS if seed % 3 == 0 else {}
        try:
            check(random_memory(seed), size, size > 1 and seed % 5 == 0, **flags)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}:\n{random_memory(seed)}") from error


def work(chunked, op):
    return [value for value in chunked.program.values if value.op.startswith(op)]


@pytest.mark.parametrize("name", all_slow_but(CATALOG, "gla", "gated_deltanet"))
def test_the_catalog_has_lean_chunks(name):
    *counts, has_key = CATALOG[name]
    for options, products in zip(({}, FLAGS), counts, strict=True):
        _, chunked = chunks_of(program_of(stqla.load(name), 16, 16, **options))
        assert len(work(chunked, "dot")) == products
        assert {chunked.key in each.axes for each in work(chunked, "decay")} <= {has_key}


def test_a_gate_of_one_is_not_scanned():
    assert not work(chunks_of(program_of(cell_of(MEMORIES["delta"])))[1], "decay")


def test_scalar_factors_do_not_part_a_key_from_itself():
    factored, distributed = (
        chunks_of(program_of(cell_of(MEMORIES[name])))[1] for name in ("delta", "distributed")
    )
    assert len(work(distributed, "dot")) == len(work(factored, "dot"))


def test_heads_that_share_their_keys_share_their_scores():
    _, chunked = chunks_of(
        program_of(cell_of("S = g * S[t-1] + outer(outer(b, k1), v)\ny = dot(S, k1, K)"))
    )
    (scores,) = (each for each in work(chunked, "dot") if chunked.steps.then in each.axes)
    assert set(scores.axes) == set(chunked.steps)


def test_a_fused_chunk_takes_on_the_work_that_only_its_loop_needs():
    body = "S = exp(-a) * S[t-1] + outer(tanh(k), tanh(v))\ny = dot(S, q, K) + tanh(v)"
    program = program_of(cell_of(body))
    inputs = chunk(program, *program.states, 4, fused=True).inputs
    assert sorted(value.label.name or value.op for value in inputs) == ["a", "k", "q", "tanh"]


def test_a_long_chain_is_left_to_a_sweep():
    program = program_of(cell_of(f"S = S[t-1] + outer({'tanh(' * 20}k{')' * 20}, v)" + READ))
    assert "tanh" in [value.op for value in chunk(program, *program.states, 4, fused=True).inputs]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("S = tanh(S[t-1]) + outer(k, v)" + READ, "is not linear"),
        ("S: (G, K, V) = S[t-1] + outer(k, tanh(dot(S[t-1], k, K)))" + READ, "is not linear"),
        ("S = exp(outer(a, u)) * S[t-1] + outer(k, v)" + READ, "has no columns"),
        ("S = S[t-1] + tanh(outer(k, v))" + READ, "has no columns"),
        ("S = S[t-2] + outer(k, v)" + READ, "shares its loop"),
        ("S = S[t-1] + outer(k, v)\ny = dot(S, q, K) + dot(S[t-3], q, K)", "is used whole"),
        ("S = S[t-1] + outer(k, v)\ny = amax(S, K)", "is not linear"),
        ("S = S[t-1] + outer(k, v)\ny = dot(S, q * sum(dot(S, p, K), V), K)", "has given"),
        ("S = S[t-1] + outer(k, v)\ny = u * dot(dot(S, u, V), q, K) + dot(S, q, K)", "one key"),
    ],
)
def test_other_loops_are_refused_with_a_reason(body, reason):
    _, choices = choose(program_of(cell_of(body)), lambda *loop: chunk(*loop, 4))
    assert any(reason in each for each in choices.values()), choices
    assert all(isinstance(each, str) for each in choices.values())


def test_a_traced_state_takes_steps():
    program = program_of(cell_of(MEMORIES["delta"]), trace=True)
    assert not chunk(program, *program.states, 4)


@pytest.mark.parametrize("name", ["mamba", "s4d", "ttt_linear"])
def test_matrix_states_outside_the_family_are_refused(name):
    program = program_of(stqla.load(name), 16, 16)
    assert not any(chunk(program, state, 4) for state in program.states)
