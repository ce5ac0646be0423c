"""The module that `stqla.compile` returns: a stack of layers, called as `nn.LSTM` is."""

import warnings
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from stqla.catalog import CellLike, load
from stqla.diagnostics import CellError
from stqla.nn.layer import Layer, State
from stqla.nn.padding import Packing, live_steps
from stqla.nn.shortcut import Shortcut
from stqla.nn.stack import bind_stack, width_of
from stqla.report import check
from stqla.runtime import engine
from stqla.runtime.reference import state_dtype
from stqla.runtime.routine import FLOATS, expect

Lengths = Tensor | Sequence[int] | int


class Recurrent(nn.Module):
    """A compiled cell, in any number of layers and one or both directions.

    `cell` is a `Cell`, a catalog name or a path. `input_size` sizes its first input's space,
    `hidden_size` sizes `H` and `sizes` the others; `consts` overrides its constants. The options
    shared with `nn.LSTM` mean what they mean there. `strict` refuses a weak cell, and
    `backend="reference"` runs plain PyTorch operations in place of the kernels.
    """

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
        self.backend = backend
        self.cell = cell
        self._shortcut: Shortcut | None = None

        self._stack: list[list[str]] = []
        suffixes = ["", "_reverse"] if bidirectional else [""]
        bindings = bind_stack(
            cell, input_size, hidden_size, sizes, consts, num_layers, bidirectional
        )
        for index, binding in enumerate(bindings):
            self._stack.append([f"l{index}{suffix}" for suffix in suffixes])
            for name, suffix in zip(self._stack[-1], suffixes, strict=True):
                self.add_module(name, Layer(cell, binding, name, bool(suffix), device, dtype))
        if not cell.params:  # something has to follow `.to`, for `initial_state` and `path`
            self.register_buffer("_placed", torch.empty(0, device=device, dtype=dtype), False)
        self._widths = {name: width_of(axes, bindings[0]) for name, axes in cell.inputs.items()}
        self._shapes = {k: e[1] for layer in self._layers() for k, e in layer._entries.items()}
        self.output_size = len(suffixes) * width_of(next(iter(cell.outputs.values())), bindings[-1])

    @property
    def path(self) -> str:
        """What runs on the module's device: "cpu kernels", "cuda kernels" or "reference"."""
        device = self._sample().device
        fused = self.backend == "auto" and engine.supports(device)
        fused = fused and all(layer._has_kernels for layer in self._layers())
        return f"{device.type} kernels" if fused else "reference"

    def forward(
        self,
        x: Any,
        state: Mapping[str, Tensor] | None = None,
        lengths: Lengths | None = None,
        reset: Tensor | PackedSequence | None = None,
        *,
        _mode: Literal["sequence", "step", "trace"] = "sequence",
    ) -> tuple[Any, State]:
        """Runs whole sequences, and returns the output and the final state.

        `x` is (time, batch, features), (time, features) or a `PackedSequence`, or a tuple of these
        if the cell has several inputs. `lengths` ends each row, and `reset` marks the steps that
        start a new sequence. `step` and `trace` come through here, so that hooks see every call.
        """
        repeatable = _mode == "step" and type(state) is dict and not torch.compiler.is_compiling()
        if repeatable and self._shortcut and (result := self._shortcut(self, x, state, reset)):
            return result
        result = self._forward(x, state, lengths, reset, _mode)
        if repeatable and self.backend == "auto":
            self._shortcut = Shortcut(self, x, state, reset)
        return result

    def _forward(
        self, x: Any, state: Any, lengths: Any, reset: Any, mode: str
    ) -> tuple[Any, State]:
        xs: Any = [x] if isinstance(x, (Tensor, PackedSequence)) else x
        if not isinstance(xs, tuple | list) or len(xs) != len(self._widths):
            got = len(xs) if isinstance(xs, tuple | list) else type(x).__name__
            names = ", ".join(self._widths)
            raise TypeError(f"expected one tensor for each input ({names}), but got {got}")

        packing, live = None, None
        if isinstance(xs[0], PackedSequence):
            if lengths is not None or mode == "step":
                raise ValueError("a PackedSequence has its own lengths, and is not a single step")
            if (rank := xs[0].data.dim()) != 2:
                raise ValueError(f"expected packed (steps, features), but got {rank} dimensions")
            packing = Packing(xs[0])
            xs = [self._swap(packing.pad(each)) for each in xs]
            reset = reset if isinstance(reset, Tensor | None) else self._swap(packing.pad(reset))
        lead = self._check(xs, state, reset, mode)

        batched = len(lead) == (1 if mode == "step" else 2)
        inputs = [self._enter(each, mode, batched) for each in xs]
        flags = None if reset is None else self._enter(reset.unsqueeze(-1), mode, batched)
        if packing is not None:
            live = packing.live
        elif lengths is not None:
            live = live_steps(lengths, inputs[0], batched)
        if state and not batched:
            state = {key: entry.unsqueeze(0) for key, entry in state.items()}

        named, finals = self._run(inputs, state or {}, flags, live, mode == "trace")

        if packing is not None:
            results: list[Any] = [packing.pack(y) for y in named.values()]
        else:
            results = [self._leave(y, mode, batched) for y in named.values()]
        if not batched:
            finals = {key: entry.squeeze(0) for key, entry in finals.items()}
        if mode == "trace":
            return dict(zip(named, results, strict=True)), finals
        return results[0] if len(results) == 1 else tuple(results), finals

    def step(
        self, x: Any, state: Mapping[str, Tensor] | None = None, reset: Tensor | None = None
    ) -> tuple[Any, State]:
        """Runs one step. `x` is (batch, features) or (features,), and `reset` has a flag a row."""
        if self.bidirectional:
            raise ValueError("a bidirectional module needs the whole sequence, and cannot step")
        return self(x, state, None, reset, _mode="step")

    def trace(
        self,
        x: Any,
        state: Mapping[str, Tensor] | None = None,
        lengths: Lengths | None = None,
        reset: Tensor | PackedSequence | None = None,
    ) -> dict[str, Tensor]:
        """Every equation's values, keyed like `l0.f` and laid out like the output."""
        return self(x, state, lengths, reset, _mode="trace")[0]

    def initial_state(self, batch: int | None = None) -> State:
        """The state before the first step: for `batch` rows, or else for unbatched input."""
        sample, rows = self._sample(), () if batch is None else (batch,)
        state = {}
        for layer in self._layers():
            for key, (name, shape, _) in layer._entries.items():
                init = layer._init(name, sample.dtype, sample.device, autocast=False)
                zeros = sample.new_zeros((*rows, *shape), dtype=state_dtype(sample.dtype))
                state[key] = zeros if init is None else zeros + init
        return state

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
        words += [f"{k}={getattr(self, k)}" for k, v in defaults.items() if getattr(self, k) != v]
        return ", ".join([*words, f"path={self.path!r}"])

    def _layers(self) -> list[Layer]:
        return [getattr(self, name) for names in self._stack for name in names]

    def _sample(self) -> Tensor:
        """A tensor with the module's dtype and device."""
        return [*self.parameters(), *self.buffers()][0]

    def _check(self, xs: Sequence[Any], state: Any, reset: Any, mode: str) -> tuple[int, ...]:
        """Checks a call in the caller's layout. Returns the input's shape before its features."""
        x, rank = xs[0], 2 if mode == "step" else 3
        if not isinstance(x, Tensor):
            raise TypeError(f"expected the input to be a tensor, but got {type(x).__name__}")
        if x.dim() not in (rank, rank - 1) or x.is_nested:
            lead = "batch" if rank == 2 else "batch, time" if self.batch_first else "time, batch"
            raise ValueError(
                f"expected a dense input of shape ({lead}, features), with or without the batch, "
                f"but got {x.dim()} dimensions"
            )
        shape = tuple(x.shape[:-1])
        for each, (name, width) in zip(xs, self._widths.items(), strict=True):
            dtypes = FLOATS if each is x or _autocast(x) else (x.dtype,)
            expect(each, f"input {name}", (*shape, width), dtypes, x.device)
        if reset is not None:
            expect(reset, "reset", shape, (torch.bool,), x.device)
        if state is not None:
            if not isinstance(state, Mapping):
                raise TypeError(f"expected the state to be a dict, but got {type(state).__name__}")
            for key, entry in state.items():
                if key not in self._shapes:
                    raise ValueError(f"unknown state {key!r}: expected {sorted(self._shapes)}")
                if x.dim() < rank:  # The layers check it too, but only once it has a batch.
                    expect(entry, f"state {key!r}", self._shapes[key], FLOATS, x.device)
        return shape

    def _swap(self, x: Tensor) -> Tensor:
        return x.transpose(0, 1) if self.batch_first else x

    def _enter(self, x: Tensor, mode: str, batched: bool) -> Tensor:
        """From the caller's layout to (time, batch, features)."""
        if mode == "step":
            return x.unsqueeze(0) if batched else x[None, None]
        return self._swap(x) if batched else x.unsqueeze(1)

    def _leave(self, y: Tensor, mode: str, batched: bool) -> Tensor:
        if mode == "step":
            return y.squeeze(0) if batched else y.squeeze((0, 1))
        return self._swap(y) if batched else y.squeeze(1)

    def _run(
        self,
        inputs: list[Tensor],
        state: Mapping[str, Tensor],
        reset: Tensor | None,
        live: Tensor | None,
        trace: bool,
    ) -> tuple[dict[str, Tensor], State]:
        """Runs the stack. Returns the last layer's outputs, or every equation, and the state."""
        autocast = _autocast(inputs[0])
        if autocast:
            inputs = [x.to(torch.get_autocast_dtype(x.device.type)) for x in inputs]
        resets = [reset, _reversed_resets(reset, live) if self.bidirectional else None]
        fused = self.backend == "auto"
        finals: State = {}
        traced: dict[str, Tensor] = {}
        for names in self._stack:
            directions = []
            for name, flags in zip(names, resets, strict=False):
                layer = getattr(self, name)
                ys, ends = layer(inputs, state, flags, live, trace, fused, autocast)
                finals.update(ends)
                if trace:
                    traced |= {f"{name}.{key}": y for key, y in ys.items()}
                    ys = {key: ys[key] for key in self.cell.outputs}
                directions.append(ys)
            outputs = directions[0]
            if self.bidirectional:
                outputs = {key: torch.cat([y, directions[1][key]], 2) for key, y in outputs.items()}
            if names is not self._stack[-1]:
                first = next(iter(outputs.values()))
                inputs = [nn.functional.dropout(first, self.dropout, self.training), *inputs[1:]]
        return traced if trace else outputs, finals


compile = Recurrent


def _autocast(x: Tensor) -> bool:
    """Whether autocast applies to `x`. As in PyTorch, it leaves float64 alone."""
    if not torch._C._is_any_autocast_enabled() or x.dtype is torch.float64:
        return False
    # The meta device has no autocast. PyTorch 2.10 cannot compile `is_autocast_available`.
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def _reversed_resets(reset: Tensor | None, live: Tensor | None) -> Tensor | None:
    """Walking backwards, a sequence starts at the step before the one where the next starts."""
    if reset is None:
        return None
    reset = reset if live is None else reset & live
    return torch.cat([reset, reset.new_zeros(1, *reset.shape[1:])])[1:]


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
