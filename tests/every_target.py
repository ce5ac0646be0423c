"""Runs random cells, at random sizes, on every target, against the reference in float64.

    python -m tests.every_target SEED COUNT [TARGET...]

The emitted module is one of the targets, and is printed from the equations. So the reference, which
shares its step program with the others, is checked too. A target passes over the cells that do not
concern it: Triton takes short runs of dense loops, and only kernels draw the reference's noise.
"""

import copy
import random
import re
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves, tree_map

import stqla
from stqla.targets.torch.printer import print_module
from stqla.testing import sources
from tests.c import builds
from tests.cuda.host import simulated
from tests.cuda.interpreter import interpreting
from tests.kernels.harness import assert_close
from tests.nn.test_module_emit import random_inputs, run_source
from tests.nn.zoo import gradients, loss
from tests.onnx.harness import through_onnx

INTERPRETED_STEPS = 5  # Triton's interpreter takes up to a second for each.
NOISE = re.compile(r"^  (?!buffer|param).*(normal|uniform|bernoulli)\(", re.MULTILINE)


def texts(first_seed, count):
    found = {}
    kinds = [{"max_stages": 2}] * 4 + [{"max_stages": 3}, {"max_stages": 2, "noise": True}]

    @seed(first_seed)
    @settings(
        max_examples=2 * count,
        derandomize=False,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.one_of(sources(statics=True, dropout=True, **kind) for kind in kinds))
    def collect(text):
        found[text] = None

    collect()
    return [*found][-count:]  # The first are the plainest.


@contextmanager
def same_noise():
    """PyTorch draws other numbers in float64 than in float32, so both take the latter's."""

    def draw(function, *args, dtype=None, **options):
        return function(*args, **options).to(dtype)

    torch.manual_seed(0)
    with patch.multiple(torch, rand=partial(draw, torch.rand), randn=partial(draw, torch.randn)):
        yield


class Case:
    """A module, a call of it, and what the reference gives for that."""

    def __init__(self, text):
        self.rng = rng = random.Random(text)
        torch.manual_seed(rng.getrandbits(32))
        width = rng.choice([rng.randint(1, 9), rng.randint(10, 70)])
        self.sizes, self.layers = (rng.randint(1, 20), width), 1 + (rng.random() < 0.1)
        self.rnn = stqla.compile(stqla.parse(text), *self.sizes, num_layers=self.layers).eval()
        self.steps, self.batch = rng.choice([1, 5, 17, 40]), rng.choice([1, 1, 2, 3, 9, 18])
        self.x = tree_map(torch.Tensor.float, random_inputs(self.rnn, self.steps, self.batch))
        self.flags, self.noisy = {}, bool(NOISE.search(text))
        if rng.random() < 0.3:
            self.flags["lengths"] = torch.randint(self.steps + 1, (self.batch,))
        if rng.random() < 0.3:
            self.flags["reset"] = torch.rand(self.steps, self.batch) < 0.2
        self.reference = copy.deepcopy(self.rnn).double()
        self.reference.backend = "reference"
        self.exact = self.trained(self.reference, torch.float64)

    def __str__(self):
        shape = f"sizes {self.sizes}, {self.layers} layers, {self.steps} x {self.batch}"
        return f"{shape}, {list(self.flags)}\n{self.rnn.cell.text}"

    def trained(self, module, dtype):
        """The outputs and the final state, and then the gradients."""
        x = tree_map(lambda each: each.to(dtype, copy=True).requires_grad_(), self.x)
        with same_noise():
            y, state = module(x, **self.flags)
        number = loss(y, state)
        slopes = gradients(number, module, x) if number.requires_grad else ()
        return [*tree_leaves(y), *(state[key] for key in sorted(state))], slopes

    def concerns(self, target):
        if target == "triton":
            loops = stqla.check(self.rnn.cell).loops
            return self.steps <= INTERPRETED_STEPS and any(loop.kind == "dense" for loop in loops)
        return not self.noisy or target in ("cpu", "cuda")

    def at(self, index):
        named = zip(self.rnn.cell.inputs, self.x, strict=True)
        return tuple(x if name in self.rnn.cell.statics else x[index] for name, x in named)


def agree(found, exact, dtype=torch.float32):
    for i, (got, right) in enumerate(zip(tree_leaves(found), tree_leaves(exact), strict=True)):
        assert torch.equal(got.isinf(), right.isinf()), f"tensor {i} has other infinities"
        assert_close(*(t.detach().nan_to_num(torch.nan, 0, 0) for t in (got, right)), dtype, f"{i}")


def cpu(case):
    agree(case.trained(case.rnn, torch.float32), case.exact)


def cuda(case):
    with simulated() as driver:
        driver.hurried = True
        agree(case.trained(copy.deepcopy(case.rnn), torch.float32), case.exact)


def triton(case):
    with simulated() as driver, interpreting():
        driver.hurried = driver.has_triton = True
        agree(case.trained(copy.deepcopy(case.rnn), torch.float32), case.exact)


def emitted(case):
    module = run_source(print_module(case.rnn.cell, *case.sizes, num_layers=case.layers))()
    module.load_state_dict(case.rnn.state_dict())
    agree(case.trained(module.double().eval(), torch.float64), case.exact, torch.float64)


def onnx(case):
    module = copy.deepcopy(case.reference).float()
    with through_onnx():
        y, state = module(case.x, **case.flags)
    agree([y, *(state[key] for key in sorted(state))], case.exact[0])


def stream(case):
    frozen = stqla.freeze(case.rnn, case.batch)
    cuts = [0, *sorted(case.rng.randint(1, case.steps) for _ in range(2)), case.steps]
    first = tree_map(lambda y: y[None], frozen.step(case.at(0)))
    blocks = [frozen(case.at(slice(max(a, 1), b))) for a, b in pairwise(cuts)]
    y, state = case.reference(tree_map(torch.Tensor.double, case.x))
    agree(tree_map(lambda *parts: torch.cat(parts), first, *blocks), y)
    agree([frozen.state[key] for key in state], state)


def c(case):
    with tempfile.TemporaryDirectory() as folder:
        builds.check(Path(folder), case.rnn, builds.QUICK)


TARGETS = {target.__name__: target for target in (cpu, emitted, onnx, stream, c, cuda, triton)}


def misses(first_seed, count, targets, tried):
    """Counts in `tried` the cells that each target ran."""
    for text in texts(first_seed, count):
        case = Case(text)
        for name in filter(case.concerns, targets):
            tried[name] += 1
            try:
                TARGETS[name](case)
            except Exception:
                yield f"{name} misses at {case}\n{traceback.format_exc(-2)}"


if __name__ == "__main__":
    first_seed, count, *targets = sys.argv[1:]
    missed, tried = 0, Counter()
    for miss in misses(int(first_seed), int(count), targets or TARGETS, tried):
        print(miss, flush=True)
        missed += 1
    print(f"{missed} misses in these numbers of cells: {dict(tried)}")
