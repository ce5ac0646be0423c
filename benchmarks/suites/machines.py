"""The time of a gradient through a dataflow matrix machine."""

import random
from collections.abc import Callable

import torch

from stqla.dmm import NEURONS, Constant, Machine, wire

from ..contest import timed

TICKS, WEIGHTS = 140, 3000
KINDS = ["accumulator", "product", "tanh", "dot", "max_norm", "compare"]
TEXT = "test string..."
# The number of neurons, whether the machine rewrites itself, and whether it reads vectors.
MACHINES = {
    "dense, over characters": (43, False, False),
    "dense, over characters, through Self": (43, True, False),
    "dense, over vectors of 32": (43, False, True),
    "sparse (600 neurons), over characters": (600, False, False),
}


def random_machine(neurons: int, *, rewrites: bool = False) -> Machine:
    """WEIGHTS links among neurons of every kind. With few neurons, most are joined to most."""
    names = [f"{KINDS[i % len(KINDS)]}:{i}" for i in range(neurons)]
    targets = [f"{name}.{port}" for name in names for port in NEURONS[name.split(":")[0]].ports]
    rng = random.Random(0)
    links: dict[str, dict[str, float]] = {target: {"input": 0.1} for target in targets}
    pairs = [(target, source) for target in targets for source in names]
    for target, source in rng.sample(pairs, WEIGHTS - len(targets)):
        links[target][source] = rng.gauss(0, 0.01)
    decay = Constant(wire(links) * -1e-3)  # so Self changes every weight at every tick
    matrix = wire(links) + (wire({"Self.y": "decay"}) if rewrites else 0)
    return Machine(matrix, {"decay": decay})


def characters(text: str) -> list[dict[str, float]]:
    """A one-hot every ten ticks, as the duplicate detector reads them."""
    return [{} if tick % 10 else {text[tick // 10]: 1.0} for tick in range(TICKS)]


def gradient(machine: Machine, feed: list, *path: str) -> Callable[[], None]:
    def work() -> None:
        machine.weights.requires_grad_()
        loss = machine.run(TICKS, {"input": feed}).output("accumulator:0", "out", *path).square()
        (slope,) = torch.autograd.grad(loss.sum(), machine.weights)
        assert slope.isfinite().all() and slope.any()

    return work


def machines(run, machine):
    neurons, rewrites, vectors = MACHINES[machine]
    built = random_machine(neurons, rewrites=rewrites)
    feed = [list(torch.randn(TICKS, 32) / 10)] if vectors else [characters(TEXT), "t"]
    return {"seconds": timed({machine: gradient(built, *feed)}, run.seconds)[machine]}


def alphabet(run):
    """Streams one-hots through a small machine. Only the number of distinct symbols varies."""

    def ticks(symbols):
        machine = Machine(wire({"tanh": "input", "max_norm": "tanh"}))
        feed = [{f"symbol {tick % symbols}": 1} for tick in range(2000)]
        return lambda: machine.run(len(feed), {"input": feed})

    many, two = timed({"many": ticks(2000), "two": ticks(2)}, run.seconds).values()
    return {"ratio": many / two}
