"""Damages cells at random, and requires that nothing but `CellError` comes of it.

    python -m tests.language.fuzzing FIRST_SEED COUNT

It runs in a process of its own, under a cap on memory and on each text's processor time.
"""

import random
import re
import resource
import signal
import sys
import traceback
import warnings

import stqla
from stqla import catalog
from stqla.analysis import verify
from stqla.compiler import step_program
from stqla.step.lower import Lowering, Options, Precision

MOST_BYTES, MOST_SECONDS = 2 << 30, 20
TOKEN = re.compile(r'"[^"\n]*"|[\d.]+e[-+]\d+|[\w.]+|->|\*\*|[<>=!]=|\S|\n')
REUSE = """use gru
def twice(f, v) = iterate(f, v, 2)
def unit(v, A) = v * rsqrt(sum(v * v, A) + 1e-6)
def back(M, v) = M.T @ v - v[t-1]
cell Inner(u: X) -> a: X, b: scalar
  size L = 3
  const n = 2
  param w: (X, L)
  def smooth(v, i) = tanh(v + at(window(u, L), L, i))
  a = iterate(smooth, sum(w * window(u, L), L), n)
  b = mean(a[t-n])
cell Outer(x: X, s: S static) -> y: H
  size Z = 2 * H
  const steps = layer + 2
  param W: H -> H
  param U: S -> Z
  param c: complex H
  assume -1 <= x <= 1
  init y = tanh(p)
  p, q = split(U @ s, H, H)
  g = GRU(x)
  a, b = Inner(g + y[t-1], L=2, n=steps - 1)
  loss = dot(unit(a, H), back(abs(W), q), H) ** 2
  z: Z = [twice(sigmoid, b * real(c * a)), grad(loss, a)]
  y, _ = split(reshape(z, Z -> Z), H, H)
"""
WORDS = """scalar symmetric complex static per def use iterate cell size const init param assume
    outer sum index identity inf layer t T X H _ 0 1 2 -1 0.5 4096 1e9 1e-400 ( ) [ ] , = -> @
    ** : .T reshape split window at grad solve dot normal bernoulli locked_dropout surrogate
    \0 "" "x.cell"
""".split()  # noqa: SIM905
WRAPPERS = [
    *("iterate(tanh, {}, {n})", "window({}, {A})", "[{}, {v}]", "grad({}, {v})", "({}).T"),
    *("reshape({}, {A} -> {B})", "at({}, {A}, {n})", "split({}, {A}, {B})", "{v}({})"),
    *("dot({}, {v}, {A})", "solve({}, {v}, {A} -> {B})", "({} ** {n})", "{v}[t-{}]", "{v} @ {}"),
    *("iterate({v}, {}, {n})", "{v}({}, {A}={n})", "complex({}, {v})", "normal({}, {v})"),
]


def damaged(rng, texts):
    """A text with a few of its tokens, expressions or lines changed."""
    text = REUSE if rng.random() < 0.4 else rng.choice(texts)
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        text = rng.choice([_token, _token, _wrapped, _wrapped, _line])(rng, text, texts)
    return text


def _token(rng, text, _):
    tokens = TOKEN.findall(text)
    at = rng.randrange(len(tokens))
    alike = [token for token in tokens if token.isidentifier() == tokens[at].isidentifier()]
    tokens[at] = rng.choice(rng.choice([alike, alike, WORDS, [""]]))
    return " ".join(tokens)


def _wrapped(rng, text, _):
    tokens = TOKEN.findall(text)
    names = [token for token in tokens if token.isidentifier()]
    spaces = [name for name in names if name.isupper()] or names
    ends = [*tokens[1:], "\n"]
    at = rng.choice([i for i, t in enumerate(tokens) if t[0].isalnum() and ends[i] not in "([=:"])
    choices = {"v": names, "A": spaces, "B": spaces, "n": ["0", "1", "3", "4096", *names]}
    holes = {hole: rng.choice(among) for hole, among in choices.items()}
    tokens[at] = rng.choice(WRAPPERS).format(tokens[at], **holes)
    return " ".join(tokens)


def _line(rng, text, texts):
    lines = text.split("\n")
    other = rng.choice(rng.choice([text, text, REUSE, rng.choice(texts)]).split("\n"))
    at = rng.randrange(len(lines))
    lines[at : at + rng.randrange(2)] = [other] * rng.randrange(2)
    return "\n".join(lines)


def try_out(text):
    """Whether the text is a cell. One that is must print, be judged and be lowered."""
    try:
        cell = stqla.parse(text)
        assert stqla.parse(str(cell)) == cell
        report = stqla.check(cell)
        claims = (claim for loop in report.loops for claim in loop.claims)
        verify(cell, report.proof or report.refutation, *claims)
        free = {space: 3 for space in ("S",) if cell.sizes.get(space, 0) is None}
        binding = cell.bind(4, 4 if "H" in cell.sizes else None, free)
        options = Options(reset=True, lengths=True)
        step_program(Lowering(cell.unrolled(binding), binding, options, Precision()))
    except stqla.CellError as error:
        assert error.message in str(error)
        return False
    return True


def _too_slow(*_):
    raise TimeoutError(f"over {MOST_SECONDS} s")


def main(first, count):
    warnings.simplefilter("ignore", stqla.CellWarning)
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    signal.signal(signal.SIGVTALRM, _too_slow)
    texts = [str(stqla.load(name)) for name in catalog.names()]
    assert try_out(REUSE)
    cells = faults = 0
    for seed in range(first, first + count):
        text = damaged(random.Random(seed), texts)
        signal.setitimer(signal.ITIMER_VIRTUAL, MOST_SECONDS)
        try:
            cells += try_out(text)
        except Exception:
            faults += 1
            print(f"Seed {seed}:\n{text}\n{traceback.format_exc(-3)}", flush=True)
    print(f"{count} texts, {cells} cells, {faults} faults")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
