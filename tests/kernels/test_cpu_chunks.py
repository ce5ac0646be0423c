"""Linear memories in chunks on the CPU, against the reference loop in float64."""

from functools import cache
from math import inf, nan

import pytest
import torch
from torch.nn import functional as F

import stqla
from stqla import compiler
from stqla.runtime import routine
from stqla.schedule.plan import Chunks
from stqla.targets.cpu import target, threads
from stqla.targets.cpu.blocks import head
from stqla.targets.cpu.blocks.jobs import BlockWriter
from stqla.targets.cpu.processor import Processor
from tests.compiler.memories import MEMORIES, READ, SIZES, cell_of, random_memory
from tests.kernels.harness import Subject, backpropagate, compare, leaves

ODD = {"K": 11, "V": 10}
GATED_DELTA = "o = g * S[t-1]\nS: (G, K, V) = o + outer(k, b * (v - dot(o, k, K)))" + READ
CHANNELS = "o = a * S[t-1]\nS: (G, K, V) = o + outer(k, b * (v - dot(o, k, K)))" + READ
SHARED = "S: (G, K, V) = a * S[t-1] + outer(k1, v)\ny = dot(S, k1 * k1, K)"
STARTED = "param Z: (K, V)\ninit S = Z\nS = exp(a - 1) * S[t-1] + outer(k, v)" + READ
STEPS = 64 + 32 + 5  # an interval between checkpoints, part of another, and steps left over
EITHER_GATE = [GATED_DELTA, pytest.param(CHANNELS, marks=pytest.mark.slow)]


@pytest.fixture(autouse=True)
def always_in_chunks(monkeypatch):
    """Small memories and short calls run in chunks too, and a call has several windows."""
    monkeypatch.setattr(routine, "_routines", {})
    monkeypatch.setattr(target, "FEWEST_KEYS", 1)
    monkeypatch.setattr(target, "FEWEST_COLUMNS", 1)
    monkeypatch.setattr(threads, "_repays_chunks", lambda *_: True)
    monkeypatch.setattr(threads, "WINDOW_BYTES", 1)
    monkeypatch.setattr(threads, "WINDOW_ROWS", 16)


@pytest.fixture
def other_lanes(monkeypatch):
    """Sets the bytes of a vector and their number. LLVM fits any to this processor. No row is
    done again by steps, which would hide any fault that gave a NaN."""

    def force(vector_bytes, registers):
        identity = f"{target.identity()} {vector_bytes} {registers} unchecked"
        monkeypatch.setattr(Processor, "vector_bytes", vector_bytes)
        monkeypatch.setattr(Processor, "vector_registers", registers)
        monkeypatch.setattr(BlockWriter, "found_trouble", lambda self: self.k.ne(0.0, 0.0))
        monkeypatch.setattr(target, "identity", lambda: identity)

    return force


def subject_of(body, sizes=ODD, **options):
    return Subject(cell_of(body, SIZES | sizes), None, None, **options)


@cache
def flagged(body):
    subject = subject_of(body, lengths=True, reset=True)
    assert is_chunked(subject)
    return subject


def is_chunked(subject):
    plan = compiler.plan(subject.variant().program, target, compiler.Task())
    return any(isinstance(each, Chunks) for each in plan.passes)


def tame(subject, steps, batch, dtype=torch.float64):
    """Arguments by name, on which a memory neither grows nor forgets at once."""
    ports = subject.variant().signature.reads
    named = dict(zip((p.name for p in ports), subject.arguments(steps, batch, dtype), strict=True))
    for name in subject.cell.inputs:
        x = named[name]
        named[name] = 1 - torch.rand_like(x) / 4 if name in "agu" else x / 8
    if "reset" in named:
        named["reset"] = torch.rand(steps, batch) < 0.02
    if "lengths" in named:
        named["lengths"][0] = steps
    return named


def check(subject, steps, batch, dtype=torch.float64, **options):
    arguments = [*tame(subject, steps, batch, dtype).values()]
    compare(subject, steps, batch, dtype, arguments=arguments, **options)


def run(call, named, seed):
    """The output, and the gradient of each input."""
    given = leaves(named.values())
    y = call(given)[0]
    names = [name for name, x in named.items() if x.is_floating_point()]
    return {"y": y.detach()} | dict(zip(names, backpropagate([y], given, [seed]), strict=True))


@pytest.mark.parametrize("steps", [1, 15, 16, 17, 64, 80, STEPS])
def test_any_length_with_an_initial_state_lengths_and_resets(steps):
    check(flagged(GATED_DELTA), steps, 3, torch.float32, reverse=steps % 2 == 1)


@pytest.mark.parametrize("batch", [1, 7])
def test_threads_share_heads_or_rows(batch, three_threads):
    check(flagged(GATED_DELTA), 2 * STEPS, batch, torch.float32)


def test_a_reset_to_a_learned_matrix_with_a_fused_gate_on_sixteen_lanes(other_lanes):
    other_lanes(64, 32)
    subject = subject_of(STARTED, {"K": 19, "V": 21}, reset=True)
    assert is_chunked(subject)
    named = tame(subject, STEPS, 2, torch.float32)
    named["reset"][[0, 15, 16, 17, 70], 0] = True
    compare(subject, STEPS, 2, torch.float32, arguments=[*named.values()])


def test_finite_work_is_never_redone(monkeypatch):
    """The twin rounds differently, and would hide any fault that gave a NaN."""
    subject = flagged(GATED_DELTA)
    named, seed = tame(subject, 64, 2, torch.float32), torch.randn(64, 2, 20)
    named["lengths"][:] = 64
    chunked = run(subject, named, seed)
    monkeypatch.setattr(threads, "_repays_chunks", lambda *_: False)
    monkeypatch.setattr(routine, "_routines", {})
    stepped = run(subject_of(GATED_DELTA, lengths=True, reset=True), named, seed)
    for name in "y", "q", "v":
        torch.testing.assert_close(chunked[name], stepped[name])
        assert not any(map(torch.equal, chunked[name].unbind(1), stepped[name].unbind(1)))


def test_tasks_add_up_the_gradients_of_what_they_share(monkeypatch, three_threads):
    monkeypatch.setattr(head, "STATE_BYTES", 1)
    monkeypatch.setattr(head, "NARROWEST_BLOCK", 9)
    check(subject_of(SHARED, {"K": 5, "V": 27}), STEPS, 1)


@pytest.mark.parametrize("body", EITHER_GATE, ids=["scalar", "channels"])
@pytest.mark.parametrize("gates", [[0], [-0.9], [1.2, 0.8], [1e-30], [1e-30, 1, 1, 1e25, 1e-3]])
def test_unusual_gates(body, gates):
    subject = flagged(body)
    named = tame(subject, STEPS, 2, torch.float32)
    gate = named["g" if "g" in named else "a"]
    if max(gates) > 1e3:  # Whatever is written just before such a gate would swamp the rest.
        named["b"][:] = 0
    gate[20:50] = torch.tensor(gates * 30)[:30, None, None]
    compare(subject, STEPS, 2, torch.float32, arguments=[*named.values()])


@pytest.mark.parametrize("body", EITHER_GATE, ids=["scalar", "channels"])
def test_gates_whose_product_overflows_where_the_steps_do_not(body):
    subject = flagged(body)
    named, seed = tame(subject, 40, 2, torch.float32), torch.randn(40, 2, 20)
    named["S"][:] = named["b"][:24] = seed[:] = 0
    named["g" if "g" in named else "a"][18:22] = 1e20
    named["reset"][:], seed[:16] = False, 1
    got, expected = run(subject, named, seed), run(subject.exact, named, seed)
    torch.testing.assert_close(got, expected, check_dtype=False, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("body", EITHER_GATE, ids=["scalar", "channels"])
@pytest.mark.parametrize("bad", [nan, inf])
@pytest.mark.parametrize("name", ["k", "v", "b", "seed"])
def test_trouble_reaches_no_earlier_step_other_row_or_other_episode(body, name, bad):
    subject = flagged(body)
    named, seed = tame(subject, STEPS, 3, torch.float32), torch.randn(STEPS, 3, 20)
    named["lengths"][:], named["reset"][:] = STEPS, False
    named["reset"][[66, 75], 1] = True
    clean = run(subject, named, seed)
    (seed if name == "seed" else named[name])[70, 1, 0] = bad
    spoiled = run(subject, named, seed)

    assert not spoiled["v" if name == "seed" else "y"][66:75, 1].isfinite().all()
    torch.testing.assert_close(spoiled["y"][:70], clean["y"][:70])
    for key in "y", "q", "k", "v", "b":
        assert torch.equal(spoiled[key][:, ::2], clean[key][:, ::2])
        for episode in slice(66), slice(75, None):
            torch.testing.assert_close(spoiled[key][episode, 1], clean[key][episode, 1])


def test_denormal_numbers_count_again_after_a_call():
    check(flagged(GATED_DELTA), 32, 1, torch.float32)
    assert torch.tensor(1e-30) * 1e-10 > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "rate", "bound"), [(torch.float32, 1.99, 2e-4), (torch.bfloat16, 1.9, 0.1)], ids=str
)
def test_repeated_keys(dtype, rate, bound):
    subject = subject_of(MEMORIES["delta"], {"K": 64, "V": 64})
    named, seed = tame(subject, 512, 1, dtype), torch.randn(512, 1, 128).to(dtype)
    named["k"][:], named["b"][:] = F.normalize(torch.randn(2, 64)).flatten(), rate
    got = run(subject, named, seed)
    exact = run(subject.exact, {name: x.double() for name, x in named.items()}, seed)
    for name, expected in exact.items():
        assert (got[name] - expected).abs().max() < bound * expected.abs().max(), name


@pytest.mark.slow
@pytest.mark.parametrize("name", MEMORIES)
def test_each_kind_of_memory(name):
    subject = subject_of(MEMORIES[name], lengths=True, reset=True)
    assert is_chunked(subject)
    check(subject, STEPS, 2)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_random_memories(seed):
    subject = subject_of(random_memory(seed), {"K": 3 + 3 * seed, "V": 40 - 3 * seed})
    check(subject, 37, 2, reverse=seed % 2 == 1)


@pytest.mark.slow
@pytest.mark.parametrize("wanted", range(5))
def test_only_some_gradients(wanted):
    check(subject_of("S = g * S[t-1] + outer(k, v)" + READ), STEPS, 2, wanted=[wanted])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision(dtype):
    check(subject_of(GATED_DELTA), STEPS, 2, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("vectors", [(64, 32), (16, 32), (16, 16)], ids=["avx512", "neon", "sse"])
@pytest.mark.parametrize("name", ["delta", "diagonal plus rank one", "two reflections"])
def test_other_widths_of_vector(other_lanes, vectors, name):
    other_lanes(*vectors)
    check(subject_of(MEMORIES[name], {"K": 70, "V": 37}), STEPS, 2, torch.float32)


@pytest.mark.slow
def test_the_rows_of_a_learned_start_that_are_done_again_count_once(three_threads):
    subject = subject_of(STARTED, reset=True)
    named, seed = tame(subject, STEPS, 3, torch.float32), torch.randn(STEPS, 3, 20)
    named["reset"][[20, 70], 1], named["reset"][:20, 1] = True, False
    named["v"][18, 1, 0] = inf  # It reaches no gradient of the start.
    got, expected = run(subject, named, seed), run(subject.exact, named, seed)
    torch.testing.assert_close(got["Z"], expected["Z"], check_dtype=False, atol=1e-5, rtol=1e-4)


@pytest.mark.slow
def test_older_processors(older_processor):
    check(subject_of(CHANNELS), STEPS, 2, torch.float32)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mamba", "gated_deltanet"])
def test_rows_that_take_turns_add_up_the_weights_gradients(name, three_threads):
    subject = Subject(stqla.load(name), 8, 20)
    for batch in 2, 7:
        compare(subject, 70, batch)
