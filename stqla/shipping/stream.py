"""A frozen module, which runs block after block and keeps its state inside."""

import threading
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stqla import compiler
from stqla.nn.module import Recurrent
from stqla.nn.ports import listed
from stqla.runtime import reference
from stqla.schedule.signature import Role
from stqla.shipping.blocks import Block, as_array, checked_block
from stqla.shipping.snapshot import snapshot
from stqla.shipping.state import StreamState
from stqla.step.program import Program
from stqla.step.value import count
from stqla.targets.cpu.frozen.entry import entry
from stqla.targets.cpu.frozen.launcher import FrozenCode, Strided, Workspace
from stqla.targets.cpu.frozen.lines import open_lines
from stqla.targets.cpu.frozen.target import FrozenTarget
from stqla.targets.rounding import Format

RECENT_BLOCKS = 4096  # shapes of input for which a stream remembers its checks
FLOAT32 = np.dtype(np.float32)
DRAWS = {"normal": torch.randn, "uniform": torch.rand}

Rows = int | slice | Sequence[int] | np.ndarray | Tensor | None


def freeze(module: Recurrent, batch: int = 1, weights: Format = "float32") -> "Stream":
    """A stream of `batch` rows that computes what the module does now in `eval()`, in float32.

    Its matrices are packed once, as "float32", "bfloat16" or "int8".
    """
    if isinstance(batch, bool) or not isinstance(batch, Integral) or batch < 1:
        raise ValueError(f"expected batch to be a whole number from 1, but got {batch!r}")
    return Stream(_FrozenModule(module, weights), int(batch))


class _FrozenModule:
    """All that the copies of a stream share."""

    def __init__(self, module: Recurrent, format: Format) -> None:
        shot = snapshot(module, format)
        self.batch_first, self.flatten = module.batch_first, module.flatten
        self.state_form = getattr(module, "_state_form", None)
        self.opened = open_lines(shot.program)

        def load(program: Program, lines: dict[str, int]) -> FrozenCode:
            executable = compiler.build(program, FrozenTarget(format, lines), compiler.Task())
            return FrozenCode(*executable, shot.weights)

        self.main = load(self.opened.program, self.opened.lines)
        self.prelude = shot.prelude and load(shot.prelude, {})
        names = [value.label.name for value in shot.start.parameters] if shot.start else []
        self.shot = replace(shot, weights={name: shot.weights[name] for name in names})
        self.statics = [name in shot.cell.statics for name in shot.inputs]
        noise = (value for value in shot.program.inputs if value.label.role == "noise")
        self.draws = [(DRAWS[shot.noise[v.label.name].kind], count(v.axes)) for v in noise]


class _BoundBlock(NamedTuple):
    job: array
    steps: int
    shapes: list[tuple[int, ...]]  # of the outputs
    is_plain: bool  # whether the job needs only one input as it is, and one output
    block: Block
    prelude: array | None


class Stream:
    """What `stqla.freeze` returns. It runs on the thread that calls it, without the GIL.

    `copy.copy` gives a stream that shares the weights and goes on from the same state. Give each
    thread its own: threads that call the same one take turns.
    """

    def __init__(self, frozen: _FrozenModule, batch: int) -> None:
        self._frozen, self._batch, self._enter = frozen, batch, entry()
        self._state = StreamState(frozen.shot, frozen.opened, frozen.main.signature, batch)
        held = frozen.prelude.signature.writes if frozen.prelude else ()
        self._held = {port.name: np.empty((batch, *port.shape), FLOAT32) for port in held}
        self._work, self._lock = Workspace(), threading.Lock()
        self._bound: dict[tuple, _BoundBlock] = {}
        self.reset()

    @property
    def batch(self) -> int:
        return self._batch

    def __call__(self, x: Any, _step: bool = False) -> Any:
        """Runs a block of steps, laid out as the module's input, and returns the outputs alone."""
        if type(x) is np.ndarray:  # The commonest call is spelled out, since each line counts.
            bound = self._bound.get((_step, (x.shape, x.strides, x.dtype, x.flags.aligned)))
            if bound and bound.is_plain:
                job, state, y = bound.job, self._state, np.empty(bound.shapes[0], FLOAT32)
                with self._lock:
                    job[-1] = state.clock
                    state.clock += bound.steps
                    return self._enter(job, x, y)
        return self._run(x, _step)

    def step(self, x: Any) -> Any:
        """Runs one step. `x` is (batch, features), or with a batch of 1, (features,)."""
        return self.__call__(x, True)

    @property
    def state(self) -> Any:
        """A copy of the state, as the module takes and gives it. Assign to it to set the state."""
        return self.get_state()

    @state.setter
    def state(self, state: Any) -> None:
        self.set_state(state)

    def get_state(self, rows: Rows = None) -> Any:
        """A copy of the state of some rows. For a single number, it has no batch dimension."""
        chosen = self._chosen(rows)
        with self._lock:
            entries = self._state.read(chosen.reshape(-1))
        state = {
            key: torch.from_numpy(entry).reshape(chosen.shape + entry.shape[1:])
            for key, entry in entries.items()
        }
        return self._frozen.state_form.join(state) if self._frozen.state_form else state

    def set_state(self, state: Any, rows: Rows = None) -> None:
        """Sets the state of some rows. An entry that is left out goes back to its start."""
        chosen, form = self._chosen(rows), self._frozen.state_form
        state = form.split(state) if form else state
        entries = self._state.checked({} if state is None else state, chosen.shape)
        with self._lock:
            self._state.write(chosen.reshape(-1), entries)

    def reset(self, rows: Rows = None) -> None:
        """Takes some rows, or all, back to the state before the first step."""
        self.set_state(None, rows)

    def __copy__(self) -> "Stream":
        twin, rows = Stream(self._frozen, self._batch), self._chosen(None)
        with self._lock:
            twin._state.write(rows, self._state.read(rows))
        return twin

    def __deepcopy__(self, memo: dict) -> "Stream":
        return self.__copy__()

    def __reduce__(self) -> Any:
        raise TypeError(
            "a stream holds code for this processor, and cannot be pickled; "
            "save the module and the stream's state, and freeze it again"
        )

    def __repr__(self) -> str:
        shot = self._frozen.shot
        return f"Stream({shot.cell.name}, batch={self._batch}, weights={shot.format!r})"

    def _chosen(self, rows: Rows) -> np.ndarray:
        """The numbers of the rows that an index selects."""
        index: Any = slice(None) if rows is None else rows
        if not isinstance(index, slice):
            index = np.asarray(index)
            index = index if index.size else index.astype(int)
            if index.ndim > 1 or index.dtype.kind not in ("iub" if index.ndim else "iu"):
                raise TypeError(f"expected rows to be numbers, a slice or a mask, but got {rows!r}")
        return np.asarray(np.arange(self._batch)[index])

    def _run(self, x: Any, step: bool) -> Any:
        frozen, names = self._frozen, self._frozen.shot.inputs
        given = x if isinstance(x, (tuple, list, Mapping)) else [x]
        if isinstance(given, Mapping) or len(given) != len(names):
            given = listed(x, frozen.shot.cell)
        xs = [x if type(x) is np.ndarray else as_array(x, n) for x, n in zip(given, names)]  # noqa: B905
        key = step, *[(x.shape, x.strides, x.dtype, x.flags.aligned) for x in xs]
        with self._lock:
            job, steps, shapes, _, block, prelude = self._bound.get(key) or self._bind(key, xs)
            for position in block.copied:
                xs[position] = xs[position].copy()
            if any(frozen.statics):
                statics = [x for x, static in zip(xs, frozen.statics, strict=True) if static]
                xs = [x for x, static in zip(xs, frozen.statics, strict=True) if not static]
                if steps and self._state.waits:
                    self._start(statics)
                if prelude:
                    self._enter(prelude, *statics)
            for draw, width in frozen.draws:
                xs.append(draw((*block.lead, width), dtype=torch.float32, device="cpu").numpy())
            ys: list[Any] = [np.empty(shape, FLOAT32) for shape in shapes]
            job[-1] = self._state.clock
            self._state.clock += steps
            self._enter(job, *xs, *ys)
        if isinstance(given[0], Tensor):
            ys = [*map(torch.from_numpy, ys)]
        return tuple(ys) if ys[1:] else ys[0]

    def _bind(self, key: tuple, xs: list[np.ndarray]) -> _BoundBlock:
        """Checks the inputs, and remembers how to run any that have the same key."""
        frozen, shot, batch = self._frozen, self._frozen.shot, self._batch
        block = checked_block(xs, shot, batch, key[0], frozen.batch_first, frozen.flatten)
        held = {name: Strided(0, a.shape[1], a.ctypes.data) for name, a in self._held.items()}
        known = block.inputs | held

        def job(code: FrozenCode, steps: int) -> array:
            places = []
            for slot, port in enumerate(code.signature.ports):
                is_read = slot < len(code.signature.reads)
                if port.role is Role.STATE or port.name in frozen.opened.lines:
                    places.append(self._state.place(port.name))
                elif port.role is Role.SEQUENCE:
                    is_known = port.name in (known if is_read else held)
                    places.append(known[port.name] if is_known else block.place(*port.shape))
            return code.job(steps, batch, places, self._work)

        flat = frozen.flatten
        shapes = [block.lead + ((prod(own),) if flat else own) for own in shot.outputs.values()]
        is_plain = len(xs) == len(shapes) == 1 and not (block.copied or frozen.draws)
        prelude = job(frozen.prelude, 1) if frozen.prelude else None
        if len(self._bound) >= RECENT_BLOCKS:
            self._bound.clear()
        bound = _BoundBlock(
            job(frozen.main, block.steps), block.steps, shapes, is_plain, block, prelude
        )
        return self._bound.setdefault(key, bound)

    def _start(self, statics: list[np.ndarray]) -> None:
        """Fills the entries that wait for the static inputs."""
        shot, batch = self._frozen.shot, self._batch
        assert shot.start
        tensors = [torch.tensor(x.reshape(1, batch, -1).copy(), device="cpu") for x in statics]
        tensors += map(torch.from_numpy, shot.weights.values())
        with torch.autocast("cpu", enabled=False):
            starts = reference.run(shot.start, tensors, reverse=False)
        for key, start in zip(shot.start.outputs, starts, strict=True):
            rows, shape = np.flatnonzero(self._state.waiting[key]), shot.state[key].shape
            steps = np.tile(start[0].numpy()[rows], prod(shape) // start.shape[-1])
            self._state.write(rows, {key: steps.reshape(len(rows), *shape)})
            self._state.waiting[key][:] = False
        self._state.waits = False
