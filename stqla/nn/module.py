"""The module that `stqla.compile` returns: a stack of layers, called as `nn.LSTM` is."""

import warnings
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from stqla.catalog import CellLike, load
from stqla.diagnostics import CellError
from stqla.ir.cell import Cell
from stqla.ir.stack import bind_stack, width_of
from stqla.nn.layer import Layer, State
from stqla.nn.padding import Lengths, Packing, TracedPacking, checked_lengths, reversed_resets
from stqla.nn.ports import LAYOUTS, STACKED, flattened, layout_of, listed, shapes_of, unflattened
from stqla.nn.stored import Stored
from stqla.report import check
from stqla.runtime.routine import DEVICES
from stqla.targets.binder import FLOATS, Layout, expect, expect_dense
from stqla.targets.internals import may_be_watched

_FEATURES = ("features",)  # the axes of a flattened input, as errors name them


class Recurrent(Stored):
    """A compiled cell, in any number of layers and one or both directions.

    `cell` is a `Cell`, a catalog name or a path. `input_size` sizes its first input's space,
    `hidden_size` sizes `H` and `sizes` the others; `consts` overrides its constants. The options
    shared with `nn.LSTM` mean what they mean there. With `flatten=False`, inputs and outputs keep
    the header's axes. `strict` refuses a weak cell, and `backend="reference"` runs plain PyTorch
    operations in place of the kernels.
    """

    _derived: ClassVar[tuple[str, ...]] = (
        "cell",
        "_stack",
        "_entries",
        "_keys",
        "_given",
        "_traced",
    )
    _obsolete = ("_shortcut", "_widths", "_shapes")
    flatten = True  # for modules that were pickled before there was a choice

    def __init__(
        self,
        cell: CellLike,
        input_size: int | None = None,
        hidden_size: int | None = None,
        *,
        num_layers: int = 1,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        sizes: dict[str, int] | None = None,
        consts: dict[str, float] | None = None,
        flatten: bool = True,
        strict: bool = False,
        backend: Literal["auto", "reference"] = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        cell = load(cell)
        _check_options(num_layers, dropout, backend, dtype)
        num_layers = int(num_layers)
        if strict and not (report := check(cell)).strong:
            raise cell.error(f"strict=True refuses the weak cell {cell.name}", help=str(report))
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.batch_first, self.dropout, self.bidirectional = batch_first, dropout, bidirectional
        self.flatten, self.backend = flatten, backend

        shape = input_size, hidden_size, sizes, consts
        bindings = bind_stack(cell, *shape, num_layers, bidirectional)
        for names, binding in zip(self._layer_names(), bindings, strict=True):
            for name, reverse in zip(names, (False, True), strict=False):
                self.add_module(name, Layer(cell, binding, name, reverse, device, dtype))
        self._restore(cell, {})
        if not cell.params:  # `initial_state` and `path` need a tensor that follows `.to`.
            self.register_buffer("_placed", torch.empty(0, device=device, dtype=dtype), False)
        width = width_of(next(iter(cell.outputs.values())), bindings[-1])
        self.output_size = len(self._stack[-1]) * width

    @property
    def path(self) -> str:
        """What runs on the module's device: "cpu kernels", "cuda kernels" or "reference"."""
        kind = self._sample().device.type
        return f"{kind} kernels" if self.backend == "auto" and kind in DEVICES else "reference"

    def forward(
        self,
        x: Any,
        state: Mapping[str, Tensor] | None = None,
        lengths: Lengths | None = None,
        reset: Tensor | PackedSequence | None = None,
        _mode: Literal["sequence", "step", "trace"] = "sequence",
        _stacked: bool = False,
    ) -> tuple[Any, State]:
        """Runs whole sequences, and returns the output and the final state.

        `x` is (time, batch, features), (time, features) or a `PackedSequence`. Several inputs come
        as a tuple or by name, and a static one has no time axis. `lengths` ends each row, and
        `reset` marks the steps that start a new sequence.
        """
        # `step` and `trace` come through here with another `_mode`, so that hooks see every call.
        cell, flatten, trace = self.cell, self.flatten, _mode == "trace"
        xs: Any = [x] if isinstance(x, (Tensor, PackedSequence)) else x
        if not isinstance(xs, (tuple, list)) or len(xs) != len(cell.inputs):
            xs = listed(xs, cell)
        if state is not None and type(state) is not dict and not isinstance(state, Mapping):
            raise TypeError(f"expected the state to be a dict, but got {type(state).__name__}")
        for key, entry in state.items() if state else ():
            if key not in self._keys:
                raise ValueError(f"unknown state {key!r}: expected {sorted(self._keys)}")
            if entry is None:  # A layer would take it for a missing one.
                expect_dense(entry, f"state {key!r}")

        packing = None
        axes = _FEATURES if flatten else next(iter(cell.inputs.values()))
        if isinstance(xs[0], Tensor):
            if xs[0].is_nested:  # It has no shape. The layers check all else about the tensors.
                expect_dense(xs[0], "the input")
            layout = layout_of(xs[0], _mode == "step", self.batch_first, axes)
            if lengths is not None:
                lengths = checked_lengths(lengths, xs[0], layout)
        else:
            packing = _packing(xs[0], lengths, _mode == "step", axes)
            layout, lengths = LAYOUTS[False, bool(self.batch_first), 2], packing.lengths
            xs = [
                each if name in cell.statics else layout.leave(packing.pad(each))
                for name, each in zip(cell.inputs, xs, strict=True)
            ]
            reset = reset if isinstance(reset, Tensor | None) else layout.leave(packing.pad(reset))
        if not flatten:
            xs = flattened(xs, self._given, cell, layout)
        if reset is not None:
            expect(reset, "reset", tuple(xs[0].shape[:-1]), (torch.bool,), xs[0].device)

        layout = STACKED[layout] if _stacked else layout
        ys, finals = self._run(xs, state or {}, reset, lengths, layout, trace)
        if not flatten:
            ys = self._unflattened(ys, trace)
        if packing is not None:
            ys = [packing.pack(layout.enter(y)) for y in ys]
        if trace:
            keys = [f"{layer}.{name}" for layer, names in self._traced.items() for name in names]
            return dict(zip(keys, ys, strict=True)), finals
        return ys[0] if len(ys) == 1 else tuple(ys), finals

    def step(
        self, x: Any, state: Mapping[str, Tensor] | None = None, reset: Tensor | None = None
    ) -> tuple[Any, State]:
        """Runs one step. `x` is (batch, features) or (features,), and `reset` has a flag a row."""
        if self.bidirectional:
            raise ValueError("a bidirectional module needs the whole sequence, and cannot step")
        call = self if may_be_watched(self) else self.forward
        return call(x, state, None, reset, _mode="step")

    def trace(
        self,
        x: Any,
        state: Mapping[str, Tensor] | None = None,
        lengths: Lengths | None = None,
        reset: Tensor | PackedSequence | None = None,
    ) -> dict[str, Tensor]:
        """Every named equation's values, keyed like `l0.f` and laid out like the output."""
        return self(x, state, lengths, reset, _mode="trace")[0]

    def initial_state(self, batch: int | None = None) -> State:
        """The state before the first step: for `batch` rows, or else for unbatched input.

        It lacks any key whose `init` reads a static input. A call fills that in.
        """
        sample, rows = self._sample(), () if batch is None else (batch,)
        states = [layer._initial_state(rows, sample) for layer in self._layers()]
        return {key: entry for state in states for key, entry in state.items()}

    def reset_parameters(self) -> None:
        for layer in self._layers():
            layer.reset_parameters()

    def flatten_parameters(self) -> None:
        """Does nothing, so that code written for `nn.LSTM` runs as it is."""

    def extra_repr(self) -> str:
        try:
            verdict = "strong" if check(self.cell).strong else "weak"
        except CellError:
            verdict = "undecided"
        words = [f"{self.cell.name} ({verdict})", str(self.input_size), str(self.hidden_size)]
        defaults = {"num_layers": 1, "batch_first": False, "dropout": 0, "bidirectional": False}
        defaults["flatten"] = True
        words += [f"{k}={getattr(self, k)}" for k, v in defaults.items() if getattr(self, k) != v]
        return ", ".join([*words, f"path={self.path!r}"])

    def _layer_names(self) -> list[list[str]]:
        suffixes = ["", "_reverse"] if self.bidirectional else [""]
        return [[f"l{i}{suffix}" for suffix in suffixes] for i in range(self.num_layers)]

    def _layers(self) -> list[Layer]:
        return [getattr(self, name) for names in self._stack for name in names]

    def _sample(self) -> Tensor:
        """A tensor with the module's dtype and device."""
        return [*self.parameters(), *self.buffers()][0]

    def _fields(self, attributes: dict[str, Any]) -> tuple[Cell, dict[str, Any]]:
        return attributes["cell"], {}

    def _restore(self, cell: Cell, fields: dict[str, Any]) -> None:
        self.cell, self._stack = cell, self._layer_names()
        layers = {name: getattr(self, name) for names in self._stack for name in names}
        # Each layer's keys in the state, and their positions from the end of its results.
        self._entries = {
            n: [*enumerate(each._keys, -len(each._keys))] for n, each in layers.items()
        }
        self._keys = {key for layer in layers.values() for key in layer._keys}
        self._given = shapes_of([*cell.inputs], cell, layers["l0"]._binding)
        self._traced = {
            name: shapes_of(cell.unrolled(layer._binding).traced, cell, layer._binding)
            for name, layer in layers.items()
        }

    def _unflattened(self, ys: Sequence[Tensor], trace: bool) -> list[Tensor]:
        top, directions = self._traced[self._stack[-1][0]], 1 if trace else len(self._stack[-1])
        if trace:
            shapes = [shape for layer in self._traced.values() for shape in layer.values()]
        else:
            shapes = [top[name] for name in self.cell.outputs]
        return [unflattened(y, shape, directions) for y, shape in zip(ys, shapes, strict=True)]

    def _run(
        self,
        inputs: Sequence[Tensor],
        state: Mapping[str, Tensor],
        reset: Any,
        lengths: Any,
        layout: Layout,
        trace: bool,
    ) -> tuple[Sequence[Any], State]:
        """Runs the stack. Returns the last layer's outputs, or every equation, and the state."""
        flags = [] if reset is None else [reset]
        if lengths is not None:
            flags.append(lengths)
        autocast, kernels = _autocast(inputs[0]), self.backend == "auto"
        request = lengths is not None, reset is not None, trace, autocast, kernels, layout
        # The module's own table is far quicker to read than its attributes.
        layers = getattr(self, "_modules", None) or dict(self.named_children())
        finals: State = {}
        traced: list[Tensor] = []
        ys: Sequence[Tensor] = ()
        for names in self._stack:
            if ys:
                dropped = self.training and self.dropout
                below = nn.functional.dropout(ys[0], self.dropout) if dropped else ys[0]
                inputs = [below, *inputs[1:]]
            ys, given = (), [*inputs, *flags]
            for name in names:
                layer = layers[name]
                if reset is not None and layer._reverse:
                    given[len(inputs)] = reversed_resets(reset, lengths, layout)
                call = layer if may_be_watched(layer) else layer.forward
                results = [*call(given, state, request)]
                for position, key in self._entries[name]:
                    finals[key] = results.pop(position)
                if trace:
                    traced += results
                    named = dict(zip(self._traced[name], results, strict=True))
                    results = [named[output] for output in self.cell.outputs]
                if ys:
                    results = [torch.cat(both, -1) for both in zip(ys, results, strict=True)]
                ys = results
        return traced if trace else ys, finals


compile = Recurrent


def _packing(x: Any, lengths: Lengths | None, step: bool, axes: Sequence[str]) -> Packing:
    if not isinstance(x, PackedSequence):
        raise TypeError(f"expected the input to be a tensor, but got {type(x).__name__}")
    if lengths is not None or step:
        raise ValueError("a PackedSequence has its own lengths, and is not a single step")
    if x.data.dim() != 1 + len(axes):
        shape = ", ".join(["steps", *axes])
        raise ValueError(f"expected packed ({shape}), but got {x.data.dim()} dimensions")
    return TracedPacking(x) if torch.jit.is_tracing() else Packing(x)


def _autocast(x: Tensor) -> torch.dtype | None:
    """The dtype that autocast gives products of `x`. As in PyTorch, it leaves float64 alone."""
    kind = "cpu" if x.is_cpu else x.device.type
    # The meta device has no autocast. PyTorch 2.10 cannot compile `is_autocast_available`.
    if kind != "meta" and torch.is_autocast_enabled(kind) and x.dtype is not torch.float64:
        return torch.get_autocast_dtype(kind)
    return None


def _check_options(layers: int, dropout: float, backend: str, dtype: torch.dtype | None) -> None:
    if isinstance(layers, bool) or not isinstance(layers, Integral) or layers < 1:
        raise ValueError(f"expected num_layers to be a whole number from 1, but got {layers!r}")
    if isinstance(dropout, bool) or not 0 <= dropout <= 1:
        raise ValueError(f"expected dropout to be a probability, but got {dropout!r}")
    if backend not in ("auto", "reference"):
        raise ValueError(f"expected backend to be 'auto' or 'reference', but got {backend!r}")
    if dtype is not None and dtype not in FLOATS:
        raise ValueError(f"expected dtype to be one of {FLOATS}, but got {dtype}")
    if dropout and layers == 1:
        warnings.warn("dropout acts between layers, so one layer has none", stacklevel=3)
