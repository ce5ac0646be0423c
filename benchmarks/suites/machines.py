"""The time of a gradient through a dataflow matrix machine."""

import random
from collections.abc import Callable

import torch

from stqla.dmm import NEURONS, Constant, Machine, wire

from .settings import timed
from .tables import Table

TICKS, WEIGHTS = 140, 3000
KINDS = ["accumulator", "product", "tanh", "dot", "max_norm", "compare"]
TEXT = "test string..."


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


def ticks(alphabet: int) -> Callable[[], object]:
    """Streams one-hots through a small machine. Only the number of distinct symbols varies."""
    machine = Machine(wire({"tanh": "input", "max_norm": "tanh"}))
    feed = [{f"symbol {tick % alphabet}": 1} for tick in range(2000)]
    return lambda: machine.run(len(feed), {"input": feed})


def machines(settings):
    table = Table("Machines", f"A gradient over {TICKS} ticks of {WEIGHTS:,} weights.")
    text, vectors = characters(TEXT), list(torch.randn(TICKS, 32) / 10)
    cases = {
        "dense, over characters": gradient(random_machine(43), text, "t"),
        "dense, over characters, through Self": gradient(
            random_machine(43, rewrites=True), text, "t"
        ),
        "dense, over vectors of 32": gradient(random_machine(43), vectors),
        "sparse (600 neurons), over characters": gradient(random_machine(600), text, "t"),
    }
    for name, seconds in timed(dict(settings.sample([*cases.items()])), settings.seconds).items():
        table.rows.append({"Machine": name, "Seconds": seconds})
        table.at_most(f"{name}, seconds", 1, seconds)
    if settings.thorough:
        many, two = timed({"many": ticks(2000), "two": ticks(2)}, settings.seconds).values()
        table.note(f"A tick with 2,000 symbols takes {many / two:.2f} times as long as with 2.")
    return table
