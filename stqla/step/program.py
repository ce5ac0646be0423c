"""The step program: what one layer computes in one step, for one row of the batch.

Every target runs this form, and its adjoint is another of the same form.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import MappingProxyType

from stqla.analysis.classify import Separation, separate
from stqla.graphs import inverted, postorder
from stqla.step.value import INDEXING, DType, Phase, Value, m

Visit = Callable[[Value, tuple[Value, ...]], Value]
"""Gives what takes a value's place, from the value and what took the places of its arguments."""


@dataclass(frozen=True, eq=False)
class Program:
    """For each step in order: read `inputs` and the states, write `outputs`, update the states."""

    real: DType  # of arithmetic and states
    inputs: tuple[Value, ...]
    parameters: tuple[Value, ...]
    outputs: Mapping[str, Value]
    states: Mapping[Value, Value]  # each `past` and its next value: name by name, oldest first
    # An adjoint also gives parameters' gradients. It runs backwards in time, but for the replayed
    # states, which are the forward program's.
    gradients: Mapping[str, Value] = field(default_factory=dict)
    replayed: frozenset[Value] = frozenset()
    pinned: tuple[Value, ...] = ()  # values that a plan may read, even if no result needs them
    half: DType | None = None  # to which a target may round products' factors and saved results

    def __post_init__(self) -> None:
        for name in ("outputs", "states", "gradients"):
            object.__setattr__(self, name, MappingProxyType(dict(getattr(self, name))))

    def sources(self, value: Value) -> tuple[Value, ...]:
        """What a value is computed from, in this step or an earlier one."""
        return (self.states[value],) if value.op == "past" else value.args

    @cached_property
    def values(self) -> tuple[Value, ...]:
        """Every value that is needed, each after its arguments."""
        results = [*self.states.values(), *self.outputs.values(), *self.gradients.values()]
        return tuple(postorder([*self.states, *results, *self.pinned], lambda value: value.args))

    @cached_property
    def readers(self) -> Mapping[Value, list[Value]]:
        """For any value, those that have it among their `sources`."""
        return inverted(self.values, self.sources)

    @cached_property
    def entries(self) -> dict[str, list[Value]]:
        """The states of each name, oldest first. The caller holds them as one tensor."""
        found: dict[str, list[Value]] = {}
        for past in self.states:
            if past not in self.replayed:
                found.setdefault(past.label.name, []).append(past)
        return found

    @cached_property
    def separation(self) -> Separation[Value]:
        """Its loops, learnware and firmware."""
        return separate(self.values, self.sources)

    @cached_property
    def looped(self) -> frozenset[Value]:
        """The values that lie on a loop."""
        return frozenset(value for loop in self.separation.loops for value in loop.nodes)

    @cached_property
    def weights(self) -> tuple[Value, ...]:
        """What the steps read that comes from parameters alone, and so is computed once a call."""
        read = {source for value in self.values if value.varies for source in self.sources(value)}
        read.update(self.outputs.values(), *(v.args for v in self.values if v.op == "total"))
        fixed = (v for v in self.values if v.phase is Phase.BEFORE and v.op != "number")
        return tuple(value for value in fixed if value in read)

    @cached_property
    def differentiable(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The names of all inputs and parameters that can have a gradient, and of all states."""
        read = set(self.values)
        named = [value for value in self.inputs if value.label.role == "named"]
        leaves = (*named, *filter(read.__contains__, self.parameters))
        return tuple(value.label.name for value in leaves), tuple(self.entries)

    @cached_property
    def identity(self) -> str:
        """A text that only equal programs share."""
        ports = [value.digest for value in (*self.inputs, *self.parameters)]
        outputs = [(name, value.digest) for name, value in self.outputs.items()]
        return repr((ports, outputs, [(p.digest, new.digest) for p, new in self.states.items()]))

    def mapped(self, visit: Visit) -> dict[Value, Value]:
        """What takes the place of each value."""
        new: dict[Value, Value] = {}
        for value in self.values:
            new[value] = visit(value, tuple([new[arg] for arg in value.args]))
        return new

    def rewritten(self, visit: Visit, *more_inputs: Value) -> "Program":
        """With each value replaced. Outputs and states keep their axes and dtypes."""
        new = self.mapped(visit)
        outputs = {name: m.conform(new[value], value) for name, value in self.outputs.items()}
        states = {past: m.conform(new[value], past) for past, value in self.states.items()}
        return replace(self, inputs=self.inputs + more_inputs, outputs=outputs, states=states)

    def __str__(self) -> str:
        names = {value: f"v{index}" for index, value in enumerate(self.values)}

        def line(value: Value) -> str:
            leaf = value.number if value.op == "number" else value.label.name or value.label.role
            operands = " ".join(names[arg] for arg in value.args) or str(leaf)
            if value.op == "index":
                operands = value.axes[0].name
            if value.along:
                operands += " along " + ",".join(axis.name for axis in value.along)
            if value.op == "slice" or value.label.part:
                operands += f" from {value.part.offset + value.offset}"
            axes = ",".join(axis.name for axis in value.axes)
            return f"{names[value]}: {value.dtype}[{axes}] = {value.op} {operands}"

        lines = [line(value) for value in self.values]
        lines += [f"next {names[past]} = {names[new]}" for past, new in self.states.items()]
        results = [*self.outputs.items(), *self.gradients.items()]
        return "\n".join(lines + [f"output {name} = {names[value]}" for name, value in results])


def rebuild(value: Value, args: tuple[Value, ...]) -> Value:
    """The same instruction on other arguments."""
    if value.op in INDEXING and args != value.args:
        if value.op == "slice":
            return m.slice(args[0], value.along[0], *value.spans[0])
        if value.op == "join":
            return m.join(args, value.axes, value.along[0])
        return m.view(args[0], value.axes)
    new = value if args == value.args else replace(value, args=args)
    return m.matmul(new.terms, new.axes, new.dtype) if new.op == "matmul" else new
