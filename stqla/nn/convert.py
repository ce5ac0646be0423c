"""Turns PyTorch's own recurrent modules into compiled ones."""

from copy import deepcopy
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.overrides import TorchFunctionMode

from stqla.ir.cell import Cell
from stqla.nn.gates import DRAW, gated_cell
from stqla.nn.module import Recurrent
from stqla.nn.padding import Lengths
from stqla.targets.binder import FLOATS, expect
from stqla.targets.internals import may_be_watched

# Each kind's gates in the order of PyTorch's rows, and its equations, as `gated_cell` takes them.
_KINDS = {
    "RNN_TANH": ("h", ["h = tanh({h} + {hh})"]),
    "RNN_RELU": ("h", ["h = relu({h} + {hh})"]),
    "GRU": (
        "rzn",
        [
            "r = sigmoid({r} + {hr})",
            "z = sigmoid({z} + {hz})",
            "n = tanh({n} + r * ({hn}))",
            "h = (1 - z) * n + z * h[t-1]",
        ],
    ),
    "LSTM": (
        "ifgo",
        [
            "i = sigmoid({i} + {hi})",
            "f = sigmoid({f} + {hf})",
            "g = tanh({g} + {hg})",
            "o = sigmoid({o} + {ho})",
            "c = f * c[t-1] + i * g",
            "h = o * tanh(c)",
        ],
    ),
}
_PREFIXES = {"weight_ih": "Wi", "weight_hh": "Wh", "bias_ih": "bi", "bias_hh": "bh"}
# The hooks that do nothing but compute a weight.
_WEIGHT_HOOKS = BasePruningMethod.__call__, SpectralNorm.__call__, WeightNorm.__call__

Source = nn.RNNBase | nn.RNNCellBase


class StateForm(NamedTuple):
    """Turns a state between a dict and PyTorch's form: `h`, or the tuple `(h, c)`."""

    groups: list[list[str]]  # the keys that `h` holds, then those that `c` does
    stacked: bool  # whether each has a first dimension for its keys

    def split(self, hx: Any) -> dict[str, Tensor] | None:
        if hx is None:
            return None
        parts, groups, state = hx if isinstance(hx, (tuple, list)) else (hx,), self.groups, {}
        for i, keys in enumerate(groups):
            if len(parts) != len(groups) or not isinstance(part := parts[i], Tensor):
                wanted = "a tuple (h, c)" if len(groups) == 2 else "one tensor"
                got = type(hx).__name__
                if parts is hx:
                    got = f"a {got} ({', '.join(type(each).__name__ for each in parts)})"
                raise TypeError(f"expected the state to be {wanted}, but got {got}")
            if not self.stacked:
                state[keys[0]] = part
                continue
            if part.dim() == 0 or part.size(0) != len(keys):
                expect(part, "the state", (len(keys), *part.shape[1:]), FLOATS, part.device)
            for layer, key in enumerate(keys):
                state[key] = part.select(0, layer)
        return state

    def join(self, state: dict[str, Tensor]) -> Any:
        if self.stacked:
            parts = [torch.stack([state[key] for key in keys]) for keys in self.groups]
        else:
            parts = [state[keys[0]] for keys in self.groups]
        return parts[0] if len(parts) == 1 else tuple(parts)


class Converted(Recurrent):
    """A compiled cell whose state is laid out as PyTorch's."""

    _derived = (*Recurrent._derived, "_state_form", "_lone_form")
    _has_layers = True  # whether the state has a dimension for them
    mode: str
    bias: bool
    proj_size: int
    l0: nn.Module

    def forward(  # type: ignore[override]
        self,
        input: Any,
        hx: Any = None,
        lengths: Lengths | None = None,
        reset: Any = None,
        **options: Any,
    ) -> tuple[Any, Any]:
        form = self._state_form
        if self._lone_form and not may_be_watched(self.l0):
            # A single layer can take the state as it is, unless a hook or a graph would see that.
            form, options["_stacked"] = self._lone_form, True
        y, state = super().forward(input, form.split(hx), lengths, reset, **options)
        return y, form.join(state)

    def initial_state(self, batch: int | None = None) -> Any:
        return self._state_form.join(super().initial_state(batch))

    def _restore(self, cell: Cell, fields: dict[str, Any]) -> None:
        super()._restore(cell, fields)
        names = "hc" if "l0.c" in self._keys else "h"
        layers = [layer for row in self._stack for layer in row]
        groups = [[f"{layer}.{name}" for layer in layers] for name in names]
        self._state_form = StateForm(groups, self._has_layers)
        lone = self._has_layers and len(layers) == 1
        self._lone_form = StateForm(groups, False) if lone else None


class ConvertedCell(Converted):
    """It is called as `nn.LSTMCell` and its kin are: for one step, and gives only the state."""

    _has_layers = False

    def forward(  # type: ignore[override]
        self,
        input: Any,
        hx: Any = None,
        lengths: Lengths | None = None,
        reset: Any = None,
        _mode: str = "cell",
    ) -> Any:
        if _mode != "cell":
            return super().forward(input, hx, lengths, reset, _mode=_mode)
        if lengths is not None:
            raise ValueError("a single step has no lengths: give them to `sequence`")
        return super().forward(input, hx, None, reset, _mode="step")[1]

    def sequence(
        self, input: Any, hx: Any = None, lengths: Lengths | None = None, reset: Any = None
    ) -> tuple[Any, Any]:
        """Runs (time, batch, features) in one call. Returns each step's `h`, and the last state."""
        return self(input, hx, lengths, reset, _mode="sequence")


@torch.inference_mode(False)
def from_torch(module: Source) -> Converted:
    """A compiled module with a copy of the weights of an `nn.RNN`, `nn.LSTM` or `nn.GRU`, or of an
    `nn.RNNCell`, `nn.LSTMCell` or `nn.GRUCell`.

    It has the same call, and takes `lengths` and `reset` too.
    """
    _check_convertible(module)
    weights = _weights(module)
    sample = weights["weight_ih_l0"]
    kind: type[Converted] = ConvertedCell
    options: dict[str, Any] = {}
    if isinstance(module, nn.RNNCell):
        mode, projection = f"RNN_{module.nonlinearity.upper()}", 0
    elif isinstance(module, nn.RNNCellBase):
        mode, projection = "GRU" if isinstance(module, nn.GRUCell) else "LSTM", 0
    else:
        kind, mode, projection = Converted, module.mode, module.proj_size
        options = {n: getattr(module, n) for n in ("num_layers", "batch_first", "bidirectional")}
        options["dropout"] = module.dropout if module.num_layers > 1 else 0.0
    # On the meta device it draws no weights, so the caller's random numbers are left alone.
    converted = kind(
        _cell(mode, module.bias, projection),
        module.input_size,
        module.hidden_size,
        device="meta",
        dtype=sample.dtype,
        **options,
    ).to_empty(device=sample.device)
    converted.mode, converted.bias, converted.proj_size = mode, module.bias, projection
    gates = _KINDS[mode][0]
    pieces: dict[Tensor, list[nn.Parameter]] = {}  # by the whole, so that tied weights stay tied
    for name, weight in weights.items():
        role, _, layer = name.partition("_l")
        keys = ["Whr"] if role == "weight_hr" else [_PREFIXES[role] + gate for gate in gates]
        rows = weight.detach().chunk(len(keys))
        pieces.setdefault(weight, [nn.Parameter(r.clone(), weight.requires_grad) for r in rows])
        for key, piece in zip(keys, pieces[weight], strict=True):
            converted.get_submodule(f"l{layer}").register_parameter(key, piece)
    return converted.train(module.training)


def _check_convertible(module: Source) -> None:
    """Refuses a module that may compute anything but PyTorch's equations."""
    name = type(module).__name__
    kinds = nn.RNN, nn.LSTM, nn.GRU, nn.RNNCell, nn.LSTMCell, nn.GRUCell
    base = next((kind for kind in kinds if isinstance(module, kind)), None)
    if base is None:
        raise TypeError(f"expected an nn.RNN, nn.LSTM or nn.GRU, or its Cell, but got {name}")
    for method in ("__call__", "forward", "permute_hidden"):
        own = getattr(base, method, None)  # The cells have no `permute_hidden`.
        if own and getattr(module, method) != own.__get__(module):
            raise TypeError(
                f"cannot convert this {name}, which overrides nn.{base.__name__}'s {method}; load "
                f"its weights into a plain nn.{base.__name__}, convert that, and wrap the result"
            )
    hooks = forward_hooks(module)
    for kind in ("full_backward_pre", "full_backward"):
        hooks += hooks_of(module, kind)
    if hooks:
        raise ValueError(
            f"cannot convert this {name}, whose hook {hooks[0]!r} may change what it computes; "
            "remove the hook, and register it on the result"
        )


def forward_hooks(module: nn.Module) -> list[Any]:
    """The forward hooks that may change what a call computes."""
    before = [h for h in hooks_of(module, "forward_pre") if type(h).__call__ not in _WEIGHT_HOOKS]
    return before + hooks_of(module, "forward")


def hooks_of(module: nn.Module, kind: str) -> list[Any]:
    """PyTorch has no way to list hooks, so a blank module shows where those of a kind are kept."""
    blank = nn.Module()
    getattr(blank, f"register_{kind}_hook")(print)
    tables = {name: held for name, held in vars(blank).items() if isinstance(held, dict)}
    [place] = (name for name, table in tables.items() if print in table.values())
    return list(getattr(module, place).values())


def _weights(module: Source) -> dict[str, Tensor]:
    """The weights that the module's next call would use, whatever its attributes hold now."""
    # A copy is run, since a call can change a module: `spectral_norm` iterates in each.
    # Tensors that were computed from parameters cannot be deep-copied, and need not be.
    held = [item for v in vars(module).values() for item in (v if isinstance(v, list) else [v])]
    twin = deepcopy(module, {id(t): t for t in held if isinstance(t, Tensor) and not t.is_leaf})
    sample = next(module.parameters())
    device = "cpu" if sample.is_meta else sample.device.type
    with (
        torch.enable_grad(),  # so that a computed weight shows whether it is trained
        torch.autocast(device, enabled=False),
        torch.random.fork_rng([] if device == "cpu" else [sample.device], device_type=device),
    ):
        x = sample.new_zeros(1, module.input_size)
        # The first call of a copy renews its cache of weights, and iterates less than later ones.
        _, weights, again = (_rehearse(module, twin, x) for _ in range(3))
    for name, weight in weights.items():
        if not (weight.is_meta or torch.allclose(weight, again[name], 0, 0, equal_nan=True)):
            raise ValueError(f"cannot convert a module that draws {name} at random; call eval()")
    return weights


def _rehearse(module: Source, twin: Source, x: Tensor) -> dict[str, Tensor]:
    """Calls `twin` with the values that `module` holds, and returns the weights that it used."""
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        own = attrgetter(name)(twin).detach()
        if not (own.is_meta or own.equal(tensor)):
            own.copy_(tensor.detach())
    for hook in hooks_of(twin, "forward_pre"):
        hook(twin, (x,))
    with _WeightRecorder() as recorder:
        twin.forward(x)
    roles = ["weight_ih", "weight_hh"]
    roles += ["bias_ih", "bias_hh"] if module.bias else []
    layers = ["l0"]
    if not isinstance(module, nn.RNNCellBase):
        roles += ["weight_hr"] if module.proj_size else []
        sides = ("", "_reverse") if module.bidirectional else ("",)
        layers = [f"l{index}{side}" for index in range(module.num_layers) for side in sides]
    names = [f"{role}_{layer}" for layer in layers for role in roles]
    return dict(zip(names, recorder.weights, strict=True))


class _WeightRecorder(TorchFunctionMode):
    """Notes the weights that reach PyTorch's recurrent operation."""

    weights: tuple[Tensor, ...] = ()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.rnn_tanh, torch.rnn_relu, torch.gru, torch.lstm):
            self.weights = tuple(args[2])
        elif func in (torch.rnn_tanh_cell, torch.rnn_relu_cell, torch.gru_cell, torch.lstm_cell):
            self.weights = tuple(weight for weight in args[2:] if weight is not None)
        return func(*args, **(kwargs or {}))


def _cell(mode: str, bias: bool, projection: int) -> Cell:
    gates, lines = _KINDS[mode]
    if projection:
        declared = [f"size P = {projection}", f"param Whr: H -> P = {DRAW}"]
        lines = [*declared, *lines[:-1], "h = Whr @ (o * tanh(c))"]
    return gated_cell(mode.partition("_")[0], gates, bias, lines, "P" if projection else "H")
