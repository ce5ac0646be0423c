"""Neurons that compute a sequence step by step, and their timing.

A neuron takes a tick, so a step takes `period` ticks: a neuron at `time` emits its value for step s
at tick `time + s * period`. Chains of identity neurons hold each value until it is read.
"""

from collections import defaultdict

import torch

from stqla.dmm.links import Limits
from stqla.dmm.machine import Machine
from stqla.dmm.neurons import OUT, PORTS, Constant, Neuron
from stqla.dmm.values import Leaf, V

Sum = dict[tuple[str, int], float]
"""A weighted sum of neurons' outputs: the weight of each (neuron, steps ago)."""

# No name in a cell starts with "#", so none can clash.
ONE, CLOCK, COUNTER = "one", "identity:#clock", "identity:#counter"


class Network:
    """Neurons and their timing, before the delays are padded."""

    def __init__(self) -> None:
        self.kinds: dict[str, Neuron] = {ONE: Constant(1)}
        self.inputs: dict[str, tuple[Sum, ...]] = {}
        self.times = {ONE: 0}
        self.starts: dict[str, Leaf] = {}  # for each state, its value before the first step

    def ready(self, *totals: Sum) -> int:
        """The first time at which a neuron can read these."""
        return max((self.times[n] + 1 for t in totals for n, lag in t if not lag), default=0)

    def add(self, name: str, *inputs: Sum, kind: Neuron | None = None, time: int = 0) -> str:
        """Adds a neuron, which runs as soon as its inputs are ready but not before `time`."""
        self.inputs[name], self.times[name] = inputs, max(time, self.ready(*inputs))
        if kind:
            self.kinds[name] = kind
        return name

    def apply(self, label: str, *inputs: Sum, kind: Neuron | None = None) -> Sum:
        return {(self.add(f"{label}:{len(self.inputs)}", *inputs, kind=kind), 0): 1}

    def gated(self, total: Sum, idle: Sum) -> Sum:
        """`total` on the ticks that carry a step, and `idle` on the others.

        On those, a function such as `log` would meet a 0, and its NaN would spoil the gradients.
        """
        self.add(CLOCK, {(CLOCK, 1): 1})
        self.starts[CLOCK] = 1
        return self.apply("where", {(CLOCK, 0): 1}, total, idle)

    def age(self) -> Sum:
        """The number of steps before this one."""
        self.add(COUNTER, {(COUNTER, 1): 1, (ONE, 0): 1})
        self.starts[COUNTER] = 0
        return {(COUNTER, 1): 1}

    def machine(self, period: int, dtype: torch.dtype) -> Machine:
        """Each neuron gets a chain of identities, and a reader links to the right place on it."""
        links, lengths = [], dict.fromkeys(self.times, 0)
        for target, totals in self.inputs.items():
            for port, total in zip(PORTS, totals, strict=False):
                for (source, lag), weight in total.items():
                    wait = self.times[target] - 1 - self.times[source] + lag * period
                    wait = 0 if isinstance(self.kinds.get(source), Constant) else wait
                    lengths[source] = max(lengths[source], wait)
                    links.append(((target, port, _delayed(source, wait), OUT), weight))
        Limits().check(neurons=sum(lengths.values()))
        for name, length in lengths.items():
            for wait in range(length):
                links.append(((_delayed(name, wait + 1), "x", _delayed(name, wait), OUT), 1))
        # The chains start out holding each state's values for the steps before the first.
        initial = {
            (_delayed(name, wait), OUT): start
            for name, start in self.starts.items()
            for wait in range(period - 1 - self.times[name], lengths[name] + 1, period)
        }
        return Machine(V.from_leaves(links), self.kinds, initial=initial, dtype=dtype)


def _delayed(name: str, ticks: int) -> str:
    return f"identity:{name.removeprefix('identity:')}+{ticks}" if ticks else name


def weighted(*terms: tuple[float, Sum]) -> Sum:
    result: Sum = defaultdict(float)
    for factor, total in terms:
        for source, weight in total.items():
            result[source] += factor * weight
    return result
