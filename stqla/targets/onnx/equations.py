"""The equations of ONNX's LSTM, GRU and RNN, from a node's attributes.

Only finite numbers pass from a file into a cell's text.
"""

from collections.abc import Callable, Mapping
from math import isfinite
from typing import Any

Activation = Callable[[str], str]

# Each activation's spelling, in which {0} is its argument, {1} its alpha and {2} its beta. The
# defaults of alpha and beta follow, with None where the standard gives none.
_ACTIVATIONS: dict[str, tuple[Any, ...]] = {
    "Relu": ("relu({0})",),
    "Tanh": ("tanh({0})",),
    "Sigmoid": ("sigmoid({0})",),
    "Affine": ("({1} * ({0}) + {2})", 1.0, 0.0),
    "LeakyRelu": ("leaky_relu({0}, negative_slope={1})", 0.01),
    "ThresholdedRelu": ("where({0} > {1}, {0}, 0)", 1.0),
    "ScaledTanh": ("({1} * tanh({2} * ({0})))", None, None),
    "HardSigmoid": ("clamp({1} * ({0}) + {2}, 0, 1)", 0.2, 0.5),
    "Elu": ("elu({0}, alpha={1})", 1.0),
    "Softsign": ("(({0}) / (1 + abs({0})))",),
    "Softplus": ("softplus({0})",),
}
_DEFAULTS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
GATES = {"LSTM": "iofg", "GRU": "zrn", "RNN": "h"}  # in the order of ONNX's rows


def activations(
    kind: str, attributes: Mapping[str, Any], directions: int
) -> list[list[Activation]]:
    """The activations of each direction, in the standard's order."""
    each = len(_DEFAULTS[kind])
    names = attributes.get("activations") or _DEFAULTS[kind] * directions
    # The standard's own default for an RNN lists two, whatever the direction.
    if len(names) != each * directions and (kind, len(names)) != ("RNN", 2):
        raise ValueError(f"expected {each * directions} activations, but got {len(names)}")
    # Each activation takes the next numbers that it needs.
    options = [iter(attributes.get(f"activation_{word}", ())) for word in ("alpha", "beta")]
    spellings = {name.lower(): entry for name, entry in _ACTIVATIONS.items()}
    found = []
    for name in names:
        if name.lower() not in spellings:
            raise ValueError(f"expected an activation among {[*_ACTIVATIONS]}, but got {name!r}")
        text, *defaults = spellings[name.lower()]
        numbers = map(next, options, defaults)
        found.append(text.format("{0}", *(_number(n, f"{name}'s alpha and beta") for n in numbers)))
    return [[text.format for text in found[i * each :][:each]] for i in range(directions)]


def equations(
    kind: str, attributes: Mapping[str, Any], own: list[Activation], bias: bool, peepholes: bool
) -> list[str]:
    """The equations of one direction, whose activations are `own`. The caller fills in {i}, the
    input's term of gate i, and {hi}, the hidden state's term."""

    def gate(name: str, activation: Activation, *terms: str) -> str:
        total = " + ".join(filter(None, [f"{{{name}}}", *terms]))
        if "clip" in attributes and attributes["clip"] != float("inf"):
            total = "clamp({0}, -{1}, {1})".format(total, _number(attributes["clip"], "clip"))
        return f"{name} = {activation(total)}"

    if not attributes.get("clip", 1) > 0:
        raise ValueError(f"expected clip to be positive, but got {attributes['clip']}")
    if kind == "RNN":
        return [gate("h", own[0], "{hh}")]
    if kind == "GRU":
        after = attributes.get("linear_before_reset")
        hidden = "r * ({hn})" if after else "Whn @ (r * h[t-1])" + " + bhn" * bias
        gates = [gate("z", own[0], "{hz}"), gate("r", own[0], "{hr}"), gate("n", own[1], hidden)]
        return [*gates, "h = (1 - z) * n + z * h[t-1]"]
    forget = gate("f", own[0], "{hf}", "pf * c[t-1]" * peepholes)
    return [
        gate("i", own[0], "{hi}", "pi * c[t-1]" * peepholes),
        "f = 1 - i" if attributes.get("input_forget") else forget,
        gate("g", own[1], "{hg}"),
        "c = f * c[t-1] + i * g",
        gate("o", own[0], "{ho}", "po * c" * peepholes),
        f"h = o * {own[2]('c')}",
    ]


def _number(value: Any, what: str) -> str:
    if not isinstance(value, int | float) or not isfinite(value):
        raise ValueError(f"expected {what} to be finite, but got {value!r}")
    return repr(float(value))
