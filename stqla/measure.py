"""Times forward and backward passes, and compares their results with float64."""

import ctypes
import platform
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import pairwise
from math import inf, prod
from statistics import median_low
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stqla.ir.cell import Cell
from stqla.nn import Recurrent

Work = Callable[[], object]

# For each dtype: the error to accept, and a relative change that its roundings can add up to.
PRECISIONS = {
    torch.float64: (1e-10, 1e-14),
    torch.float32: (1e-4, 4e-6),
    torch.float16: (4e-3, 1e-3),
    torch.bfloat16: (3e-2, 8e-3),
}

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # options of glibc's `mallopt`

MOST_ROUNDS = 15
PLANNED_ROUNDS = 6  # A race's bursts are so long that this many rounds fill its time.
HEAD_START = 0.6  # A rival may be this much slower than the best after one round, and less later.
OVERTIME = 3  # A race may take this many times its time, for the sake of a third round.
SENSITIVITY_MARGIN = 4  # how many times float64's own movement an error may be


class Shape(NamedTuple):
    time: int
    batch: int
    width: int

    def __str__(self) -> str:
        return str(tuple(self))


def gradients(
    outputs: Sequence[Tensor], seeds: Sequence[Tensor], sources: Sequence[Tensor]
) -> Sequence[Tensor]:
    """The backward pass from `seeds`, the outputs' gradients. What it does not reach gets zeros."""
    reached = [(y, seed) for y, seed in zip(outputs, seeds, strict=True) if y.requires_grad]
    if not reached:
        return [torch.zeros_like(source) for source in sources]
    ys, given = zip(*reached, strict=True)
    return torch.autograd.grad(ys, sources, given, materialize_grads=True)


def sizes_at(cell: Cell, width: int, given: Mapping[str, int]) -> dict[str, int]:
    """Every size of the cell. Unless given, `H` and each space with no default take `width`."""
    return cell.bind(None, None, _chosen(cell, width, given)).sizes


def _chosen(cell: Cell, width: int, given: Mapping[str, int]) -> dict[str, int]:
    free = [space for space, default in cell.sizes.items() if default is None or space == "H"]
    return {**dict.fromkeys(free, width), **given}


class Trial:
    """A compiled cell with random inputs and dense random gradients for its outputs.

    Its sizes are those of `sizes_at`, and `options` go to `compile`.
    """

    def __init__(
        self, cell: Cell, shape: Shape, sizes: Mapping[str, int] | None = None, **options: Any
    ) -> None:
        self.cell, self.shape = cell, shape
        self.sizes = sizes_at(cell, shape.width, sizes or {})
        # The other sizes follow from these, and may differ from layer to layer.
        self._chosen, self._options = _chosen(cell, shape.width, sizes or {}), options
        self.rnn = Recurrent(cell, sizes=self._chosen, **options)

        def random(axes: Sequence[str], copies: int = 1, static: bool = False) -> Tensor:
            width = copies * prod(self.sizes[axis] for axis in axes)
            size = (shape.batch, width) if static else (shape.time, shape.batch, width)
            # A scalar is often a step size or a rate, which must be positive.
            values = torch.randn(size) if axes else torch.rand(size) * 0.9 + 0.1
            return values.to(options.get("device"), options.get("dtype"))

        self.inputs = [
            _assumed(random(axes, static=name in cell.statics), name, self.rnn).requires_grad_()
            for name, axes in cell.inputs.items()
        ]
        self.seeds = [random(axes, 1 + self.rnn.bidirectional) for axes in cell.outputs.values()]

    def reference(self, **options: Any) -> "Trial":
        """The same weights and data on the reference back end, with any options changed."""
        options = self._options | {"backend": "reference"} | options
        twin = Trial(self.cell, self.shape, self._chosen, **options)
        twin.rnn.load_state_dict(self.rnn.state_dict())
        twin.rnn.train(self.rnn.training)
        with torch.no_grad():
            for copy, x in zip(twin.inputs + twin.seeds, self.inputs + self.seeds, strict=True):
                copy.copy_(x)
        return twin

    def train(self, **arguments: Any) -> tuple[list[Tensor], Sequence[Tensor]]:
        """Returns the outputs and final states, and the gradients of the inputs and weights."""
        outputs, state = self.rnn(tuple(self.inputs), **arguments)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        sources = [*self.inputs, *self.rnn.parameters()]
        return [*outputs, *state.values()], gradients(outputs, self.seeds, sources)


def _assumed(x: Tensor, name: str, rnn: Recurrent) -> Tensor:
    """Random input, moved to where the cell assumes that it lies."""
    low, high, binding = -inf, inf, rnn._layers()[0]._binding
    for each in (each for each in rnn.cell.assumptions if each.name == name):
        bound = float(binding.number(each.bound))
        if each.relation in ("lt", "le"):
            high = min(high, bound)
        else:
            low = max(low, bound)
    if low > -inf and high < inf:
        return low + (high - low) * x.sigmoid()
    return low + x.abs() if low > -inf else high - x.abs() if high < inf else x


def lstm_pass(shape: Shape, **options: Any) -> Work:
    """Forward and backward through an `nn.LSTM`, the yardstick for every cell."""
    lstm = torch.nn.LSTM(shape.width, shape.width, **options)
    x, seed = torch.randn(shape, requires_grad=True, **options), torch.randn(shape, **options)
    return lambda: gradients([lstm(x)[0]], [seed], [x, *lstm.parameters()])


@torch.no_grad()
def largest_error(found: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    """The largest error in any tensor, as a fraction of that tensor's largest entry.

    A tensor that cancels to nearly nothing is measured against a hundredth of the largest one.
    Where the exact result is not finite, there is nothing to compare.
    """
    errors, scales = [], []
    for tensor, wanted in zip(found, exact, strict=True):
        finite = wanted.isfinite()
        gap = (tensor.to(wanted) - wanted).abs().nan_to_num(inf, inf)
        errors.append(gap.where(finite, 0).max().item())
        scales.append(wanted.abs().where(finite, 0).max().item())
    least = max(scales) / 100 or 1
    return max(error / max(scale, least) for error, scale in zip(errors, scales, strict=True))


class Accuracy(NamedTuple):
    error: float
    limit: float
    sensitive: bool  # the limit is above the dtype's own, because the cell amplifies roundings
    finite: bool  # whether all the float64 results are

    @property
    def good(self) -> bool:
        return self.error <= self.limit


class _FixedDraws(TorchFunctionMode):
    """Within this, a cell gets the same noise whatever its dtype and device."""

    def __init__(self) -> None:
        self.generator = torch.Generator().manual_seed(0)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (torch.rand, torch.randn):
            return func(*args, **kwargs or {})
        drawn = func(*args, generator=self.generator, dtype=torch.float32, device="cpu")
        return drawn.to(kwargs["device"], kwargs["dtype"])


def _train(trial: Trial) -> tuple[list[Tensor], Sequence[Tensor]]:
    with _FixedDraws():
        return trial.train()


def compare_with_float64(trial: Trial) -> dict[str, Accuracy]:
    """The accuracy of the "values" and of the "gradients"."""
    tolerance, rounding = PRECISIONS[trial.inputs[0].dtype]
    twin = trial.reference(dtype=torch.float64, device="cpu")
    found, exact = _train(trial), _train(twin)
    errors = list(map(largest_error, found, exact))
    limits = [tolerance, tolerance]
    if max(errors) > tolerance:
        # At a kink or in a chaotic loop, float64 itself moves far when the data is barely changed.
        with torch.no_grad():
            for tensor in [*twin.inputs, *twin.rnn.parameters()]:
                tensor.mul_(1 + rounding * torch.empty_like(tensor).uniform_(-1, 1))
        moved = map(largest_error, _train(twin), exact)
        limits = [max(tolerance, SENSITIVITY_MARGIN * each) for each in moved]
    return {
        name: Accuracy(error, limit, limit > tolerance, all(t.isfinite().all() for t in tensors))
        for name, error, limit, tensors in zip(
            ("values", "gradients"), errors, limits, exact, strict=True
        )
    }


def keep_freed_memory() -> bool:
    """Stops glibc from giving memory back to the system, and says whether it could.

    Otherwise each call pays a page fault for every page of its large tensors.
    """
    if platform.libc_ver()[0] != "glibc":
        return False
    mallopt = ctypes.CDLL(None).mallopt
    return bool(mallopt(M_MMAP_MAX, 0) and mallopt(M_TRIM_THRESHOLD, -1))


def clock() -> float:
    """The time in seconds, once the GPU, if one is in use, has finished its work."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def race(
    works: Mapping[str, Work], seconds: float, rivals: Collection[str] = ()
) -> dict[str, float]:
    """The median time of a call to each work, taken in turns for about `seconds` in all.

    Each must have run once before. Only the fastest of `rivals` matters, so those that fall far
    behind it sit out the later rounds.
    """
    samples: dict[str, list[float]] = {name: [] for name in works}
    running, start = list(works), clock()
    for rounds in range(1, MOST_ROUNDS + 1):
        for name in running:
            _settle()
            samples[name].append(_burst(works[name], seconds / (PLANNED_ROUNDS * len(works))))
        best = min((median_low(samples[name]) for name in rivals), default=inf)
        behind = best * (1 + HEAD_START / rounds)
        running = [name for name in running if name not in rivals or min(samples[name]) <= behind]
        if rounds > 1 and clock() - start > seconds * (1 if rounds > 2 else OVERTIME):
            break
    return {name: median_low(times) for name, times in samples.items()}


def _burst(work: Work, seconds: float) -> float:
    """The median time of the calls that fit in `seconds`, or the time of one.

    Short calls are repeated, since the first must wake threads and refill the caches.
    """
    marks = [clock()]
    while len(marks) == 1 or marks[-1] - marks[0] < seconds:
        work()
        marks.append(clock())
    return median_low(end - start for start, end in pairwise(marks))


def _settle() -> None:
    """Waits for idle threads to stop spinning, so that they do not slow another library's."""
    for _ in range(20):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.001:
            return
