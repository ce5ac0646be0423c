"""Turns PyTorch's own recurrent modules into compiled ones."""

from copy import deepcopy
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.overrides import TorchFunctionMode

from stqla.catalog import parse
from stqla.ir.cell import Cell
from stqla.nn.module import Recurrent
from stqla.nn.padding import Lengths
from stqla.targets.binder import FLOATS, expect

# Each kind's gates in the order of PyTorch's rows, and its equations. {i} is gate i's input side
# and {hi} its hidden side. The catalog's cells will not do: here the bias and projection may vary.
_RNN = "h", "h = {activation}({h} + {hh})"
_GRU = (
    "rzn",
    """r = sigmoid({r} + {hr})
  z = sigmoid({z} + {hz})
  n = tanh({n} + r * ({hn}))
  h = (1 - z) * n + z * h[t-1]""",
)
_LSTM = (
    "ifgo",
    """i = sigmoid({i} + {hi})
  f = sigmoid({f} + {hf})
  g = tanh({g} + {hg})
  o = sigmoid({o} + {ho})
  c = f * c[t-1] + i * g
  h = {project}(o * tanh(c))""",
)
_KINDS = {"RNN_TANH": _RNN, "RNN_RELU": _RNN, "GRU": _GRU, "LSTM": _LSTM}
_PREFIXES = {"weight_ih": "Wi", "weight_hh": "Wh", "bias_ih": "bi", "bias_hh": "bh"}
# The hooks that do nothing but compute a weight.
_WEIGHT_HOOKS = BasePruningMethod.__call__, SpectralNorm.__call__, WeightNorm.__call__


class Converted(Recurrent):
    """A compiled cell whose state is laid out as PyTorch's: `h`, or the tuple `(h, c)`."""

    _derived = (*Recurrent._derived, "_groups")
    mode: str
    bias: bool
    proj_size: int

    def forward(  # type: ignore[override]
        self,
        input: Any,
        hx: Any = None,
        lengths: Lengths | None = None,
        reset: Any = None,
        **options: Any,
    ) -> tuple[Any, Any]:
        y, state = super().forward(input, self._split(hx), lengths, reset, **options)
        return y, self._join(state)

    def initial_state(self, batch: int | None = None) -> Any:
        return self._join(super().initial_state(batch))

    def _restore(self, cell: Cell, fields: dict[str, Any]) -> None:
        super()._restore(cell, fields)
        # The keys that `h` stacks, then those that `c` does.
        names = "hc" if "l0.c" in self._keys else "h"
        layers = [layer for row in self._stack for layer in row]
        self._groups = [[f"{layer}.{name}" for layer in layers] for name in names]

    def _split(self, hx: Any) -> dict[str, Tensor] | None:
        if hx is None:
            return None
        parts, groups, state = hx if isinstance(hx, (tuple, list)) else (hx,), self._groups, {}
        for i, keys in enumerate(groups):
            if len(parts) != len(groups) or not isinstance(part := parts[i], Tensor):
                wanted = "a tuple (h, c)" if len(groups) == 2 else "one tensor"
                raise TypeError(f"expected the state to be {wanted}, but got {type(hx).__name__}")
            if part.dim() == 0 or part.size(0) != len(keys):
                expect(part, "the state", (len(keys), *part.shape[1:]), FLOATS, part.device)
            for layer, key in enumerate(keys):
                state[key] = part.select(0, layer)
        return state

    def _join(self, state: dict[str, Tensor]) -> Any:
        parts = [torch.stack([state[key] for key in keys]) for keys in self._groups]
        return parts[0] if len(parts) == 1 else tuple(parts)


@torch.inference_mode(False)
def from_torch(module: nn.RNNBase) -> Converted:
    """A compiled module with a copy of the weights of an `nn.RNN`, `nn.LSTM` or `nn.GRU`.

    It has the same call, and takes `lengths` and `reset` too.
    """
    _check_convertible(module)
    weights = _weights(module)
    sample = weights["weight_ih_l0"]
    # On the meta device it draws no weights, so the caller's random numbers are left alone.
    converted = Converted(
        parse(_source(module)),
        module.input_size,
        module.hidden_size,
        num_layers=module.num_layers,
        batch_first=module.batch_first,
        dropout=module.dropout if module.num_layers > 1 else 0.0,
        bidirectional=module.bidirectional,
        device="meta",
        dtype=sample.dtype,
    ).to_empty(device=sample.device)
    converted.mode, converted.bias, converted.proj_size = module.mode, module.bias, module.proj_size
    gates = _KINDS[module.mode][0]
    pieces: dict[Tensor, list[nn.Parameter]] = {}  # by the whole, so that tied weights stay tied
    for name, weight in weights.items():
        role, _, layer = name.partition("_l")
        keys = ["Whr"] if role == "weight_hr" else [_PREFIXES[role] + gate for gate in gates]
        rows = weight.detach().chunk(len(keys))
        pieces.setdefault(weight, [nn.Parameter(r.clone(), weight.requires_grad) for r in rows])
        for key, piece in zip(keys, pieces[weight], strict=True):
            converted.get_submodule(f"l{layer}").register_parameter(key, piece)
    return converted.train(module.training)


def _check_convertible(module: nn.RNNBase) -> None:
    """Refuses a module that may compute anything but PyTorch's equations."""
    name = type(module).__name__
    base = next((kind for kind in (nn.RNN, nn.LSTM, nn.GRU) if isinstance(module, kind)), None)
    if base is None:
        raise TypeError(f"expected an nn.RNN, nn.LSTM or nn.GRU, but got {name}")
    for method in ("__call__", "forward", "permute_hidden"):
        if getattr(module, method) != getattr(base, method).__get__(module):
            raise TypeError(
                f"cannot convert this {name}, which overrides nn.{base.__name__}'s {method}; load "
                f"its weights into a plain nn.{base.__name__}, convert that, and wrap the result"
            )
    hooks = [h for h in _hooks(module, "forward_pre") if type(h).__call__ not in _WEIGHT_HOOKS]
    for kind in ("forward", "full_backward_pre", "full_backward"):
        hooks += _hooks(module, kind)
    if hooks:
        raise ValueError(
            f"cannot convert this {name}, whose hook {hooks[0]!r} may change what it computes; "
            "remove the hook, and register it on the result"
        )


def _hooks(module: nn.Module, kind: str) -> list[Any]:
    """PyTorch has no way to list hooks, so a blank module shows where those of a kind are kept."""
    blank = nn.Module()
    getattr(blank, f"register_{kind}_hook")(print)
    tables = {name: held for name, held in vars(blank).items() if isinstance(held, dict)}
    [place] = (name for name, table in tables.items() if print in table.values())
    return list(getattr(module, place).values())


def _weights(module: nn.RNNBase) -> dict[str, Tensor]:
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
        x = sample.new_zeros(1, 1, module.input_size)
        # The first call of a copy renews its cache of weights, and iterates less than later ones.
        _, weights, again = (_rehearse(module, twin, x) for _ in range(3))
    for name, weight in weights.items():
        if not (weight.is_meta or torch.allclose(weight, again[name], 0, 0, equal_nan=True)):
            raise ValueError(f"cannot convert a module that draws {name} at random; call eval()")
    return weights


def _rehearse(module: nn.RNNBase, twin: nn.RNNBase, x: Tensor) -> dict[str, Tensor]:
    """Calls `twin` with the values that `module` holds, and returns the weights that it used."""
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        own = attrgetter(name)(twin).detach()
        if not (own.is_meta or own.equal(tensor)):
            own.copy_(tensor.detach())
    for hook in _hooks(twin, "forward_pre"):
        hook(twin, (x,))
    with _WeightRecorder() as recorder:
        twin.forward(x)
    roles = ["weight_ih", "weight_hh"]
    roles += ["bias_ih", "bias_hh"] if module.bias else []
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
        return func(*args, **(kwargs or {}))


def _source(module: nn.RNNBase) -> str:
    gates, equations = _KINDS[module.mode]
    output = "P" if module.proj_size else "H"
    bound = "uniform(-1 / sqrt(H), 1 / sqrt(H))"

    def declare(prefix: str, shape: str) -> str:
        return f"param {', '.join(prefix + gate for gate in gates)}: {shape} = {bound}"

    lines = [declare("Wi", "X -> H"), declare("Wh", f"{output} -> H")]
    if module.bias:
        lines += [declare("bi", "H"), declare("bh", "H")]
    if module.proj_size:
        lines += [f"size P = {module.proj_size}", f"param Whr: H -> P = {bound}"]
    words = {"activation": module.mode[4:].lower(), "project": "Whr @ " * bool(module.proj_size)}
    for gate in gates:
        words[gate] = f"Wi{gate} @ x" + f" + bi{gate}" * module.bias
        words[f"h{gate}"] = f"Wh{gate} @ h[t-1]" + f" + bh{gate}" * module.bias
    header = f"cell {module.mode.partition('_')[0]}(x: X) -> h: {output}"
    return "\n  ".join([header, *lines, equations.format(**words)])
