"""The network matrix as a V-value, and the limits on its growth."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from stqla.dmm.neurons import OUT, PORTS, Builtin, Neuron, resolve
from stqla.dmm.values import Leaf, Path, V


class Link(NamedTuple):
    """The path of one weight in a network matrix."""

    target: str
    input: str
    source: str
    output: str


def wire(links: Mapping[str, str | Iterable[str] | Mapping[str, Leaf]]) -> V:
    """A network matrix, from each input to its source, its sources, or its sources' weights.

    Ends are written "neuron.port". A bare input is port "x" and a bare source is port "out".

        wire({"total.x": "total", "total.y": {"input": 0.5}})
    """
    leaves: list[tuple[Path, Leaf]] = []
    for target, sources in links.items():
        names = [sources] if isinstance(sources, str) else sources
        for source in names:
            weight = sources[source] if isinstance(sources, Mapping) else 1
            path = (*_end(target, PORTS[0]), *_end(source, OUT))
            leaves += V({path: weight}).leaves.items()
    return V.from_leaves(leaves)


def _end(text: str, default: str) -> tuple[str, str]:
    neuron, dot, port = text.rpartition(".")
    return (neuron, port) if dot else (text, default)


def as_matrix(links: Iterable[Path], weights: Tensor) -> V:
    """The links as a network matrix. A weight of 0 stays a tensor, or its link would be dropped."""
    plain = (weight or weights[i] for i, weight in enumerate(weights.tolist()))
    leaves = weights if weights.requires_grad else plain
    return V.from_leaves(zip(map(tuple, links), leaves, strict=True))


def checked_link(path: Path, declared: Mapping[str, Neuron]) -> Link:
    """The link at this path, whose neurons and ports must be known."""
    if len(path) != len(Link._fields) or not all(isinstance(key, str) for key in path):
        raise ValueError(
            f"a weight's path must be four names, (neuron, input, neuron, output), not {path}"
        )
    link = Link._make(path)
    check_input(link.target, link.input, declared)
    check_output(link.source, link.output, declared)
    return link


def check_input(name: str, port: object, declared: Mapping[str, Neuron]) -> None:
    kind = resolve(name, declared)
    if isinstance(kind, Builtin) and port not in kind.ports:
        ports = ", ".join(kind.ports) or "none"
        raise ValueError(f"{name!r} has no input {port!r}; it has {ports}")


def check_output(name: str, port: object, declared: Mapping[str, Neuron]) -> None:
    if isinstance(resolve(name, declared), Builtin) and port != OUT:
        raise ValueError(f"{name!r} has no output {port!r}; it has {OUT}")


def neurons_of(links: Iterable[Link]) -> list[str]:
    """The neurons that the links join, in order of appearance."""
    return list(dict.fromkeys(name for link in links for name in (link.target, link.source)))


class GrowthError(RuntimeError):
    """A machine has grown past one of its `Limits`."""


@dataclass(frozen=True)
class Limits:
    """How large a machine may grow."""

    neurons: int = 100_000
    weights: int = 1_000_000
    leaves: int = 5_000_000  # that the neurons emit in one tick, or that the links carry

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            if not isinstance(limit, int) or limit < 0:
                raise ValueError(f"the limit on {name} must be a whole number, not {limit!r}")

    def check(self, **counts: int) -> None:
        for name, count in counts.items():
            if count > (limit := getattr(self, name)):
                raise GrowthError(
                    f"the machine has grown to {count:,} {name}, past its limit of {limit:,}; "
                    f"pass limits=Limits({name}=...) to allow more"
                )
