"""What each name in a cell is declared to be."""

import keyword
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from stqla.diagnostics import Diagnostic, Span, suggest
from stqla.ir.nodes import Axes, spell
from stqla.syntax.tree import CellTree, Expression, Statement

GIVEN_CONSTS = ("layer", "layers")
WEIGHTS = ("param", "buffer")
_MOST_SUGGESTIONS = 50  # Each one compares every name, and only the first faults are shown.

# Parameters become attributes of a torch.nn.Module, which already has these.
MODULE_ATTRIBUTES = frozenset(
    """T_destination add_module apply bfloat16 buffers call_super_init children compile cpu cuda
    double dump_patches eval extra_repr float forward get_buffer get_extra_state get_parameter
    get_submodule half ipu load_state_dict modules mtia named_buffers named_children named_modules
    named_parameters parameters register_backward_hook register_buffer register_forward_hook
    register_forward_pre_hook register_full_backward_hook register_full_backward_pre_hook
    register_load_state_dict_post_hook register_load_state_dict_pre_hook register_module
    register_parameter register_state_dict_post_hook register_state_dict_pre_hook requires_grad_
    set_extra_state set_submodule share_memory state_dict to to_empty train training type xpu
    zero_grad reset_parameters""".split()  # noqa: SIM905
)

_KINDS = {
    "input": "an input",
    "equation": "an equation",
    "param": "a parameter",
    "buffer": "a buffer",
    "const": "a constant",
    "size": "a size",
}


class MatrixShape(NamedTuple):
    """A matrix's stated shape."""

    source: Axes
    target: Axes
    per: Axes


class Scope:
    """The declarations of one cell. Faults in them are gathered in `faults`."""

    def __init__(self, tree: CellTree) -> None:
        self.faults: list[Diagnostic] = []
        self.declared: dict[str, Statement] = {}
        self.outputs: dict[str, Statement] = {}
        self.inits: dict[str, Statement] = {}
        self.assumptions = [each for each in tree.statements if each.kind == "assume"]
        # The spaces of an instance that share their names with its parameters or equations.
        self.shadowed = {each.name: each for each in tree.statements if each.kind == "space"}
        self.instances = tree.instances
        self.statics: list[str] = []
        self.complex: set[str] = set()  # the names that are stated to be
        self.stated: dict[str, Axes] = {}  # the annotated values, and vector or scalar parameters
        self.signatures: dict[str, MatrixShape] = {}
        self.symmetric: set[str] = set()
        self.matrices: set[str] = set()  # The resolver adds each name that stands left of `@`.
        for statement in tree.statements:
            if statement.kind not in ("assume", "space"):
                self._declare(statement)
        # Each space and where it first appears, in the order that inferred axes take.
        self.spaces = self._find_spaces(tree)
        for statement in (*self.outputs.values(), *self.declared.values()):
            self._annotate(statement)
        self._check_targets()
        self._check_assumptions()

    def report(self, message: str, span: Span, help: str = "", *labels: tuple[Span, str]) -> None:
        self.faults.append(Diagnostic(message, span, help, labels))

    def of_kind(self, *kinds: str) -> dict[str, Statement]:
        return {name: found for name, found in self.declared.items() if found.kind in kinds}

    def kind(self, name: str) -> str:
        """What the name means in an expression, or "" if it is not declared."""
        if name in self.declared:
            return self.declared[name].kind
        return "size" if name in self.spaces else "const" if name in GIVEN_CONSTS else ""

    def describe(self, name: str) -> str:
        return (
            f"`{name}` is {'a static input' if name in self.statics else _KINDS[self.kind(name)]}"
        )

    def instance_of(self, name: str) -> str:
        """The prefix of the innermost instance that holds a name, such as `u.`, or else nothing."""
        return next((f"{each}." for each in _prefixes(name) if each in self.instances), "")

    def suggest(self, name: str, known: Iterable[str]) -> str:
        return suggest(name, known) if len(self.faults) < _MOST_SUGGESTIONS else ""

    def axes(self, names: tuple[Expression, ...]) -> Axes:
        if _is_scalar(names):
            return ()
        found: list[str] = []
        for name in names:
            if name.form != "name":
                self.report("expected the name of a space", name.span, advice_for_axis(name))
            elif name.text not in self.spaces:
                advice = self.suggest(name.text, [*self.spaces, "scalar", "symmetric"])
                advice = advice or f"declare it, as in `size {name.text} = 16`"
                self.report(f"`{name.text}` is not a space", name.span, advice)
            elif name.text in found:
                advice = f"axes go by name, so declare a second space: `size M = {name.text}`"
                self.report(f"the axis `{name.text}` is named twice", name.span, advice)
            else:
                found.append(name.text)
        return tuple(found)

    def _declare(self, statement: Statement) -> None:
        kind, name, span = statement[:3]
        table = (
            self.outputs if kind == "output" else self.inits if kind == "init" else self.declared
        )
        if name in table:
            what = {"output": "is an output twice", "init": "has two `init` statements"}
            message = f"`{name}` {what.get(kind) or 'is defined twice'}"
            self.report(message, span, "", (table[name].span, "first here"))
            return
        table[name] = statement
        if table is not self.declared:
            return
        for part in name.split(".") if kind in WEIGHTS else [name]:
            private = kind in WEIGHTS and part.startswith("_")
            if keyword.iskeyword(part) or part in MODULE_ATTRIBUTES or private:
                owner = "Python" if keyword.iskeyword(part) else "torch.nn.Module"
                message = f"PyTorch cannot register the name `{part}`, which {owner} reserves"
                self.report(message, span, "choose another name")
        if kind == "size" and name in ("scalar", "symmetric"):
            self.report(f"`{name}` is a shape, so it cannot name a space", span)

    def _find_spaces(self, tree: CellTree) -> dict[str, Span]:
        """X and H are always there, and the header brings in any others that it names."""
        sizes = {each.name: each.span for each in tree.statements if each.kind in ("size", "space")}
        spaces = {"X": tree.span, "H": tree.span}
        for port in (*self.of_kind("input").values(), *self.outputs.values()):
            for axis in port.shape.axes if port.shape else ():
                if axis.text not in sizes and axis.text not in ("scalar", "symmetric"):
                    spaces.setdefault(axis.text, axis.span)
        return spaces | sizes

    def _annotate(self, statement: Statement) -> None:
        kind, name, span, shape = statement[:4]
        if shape and shape.static:
            self._make_static(statement)
        # On its own, `complex` is a space if there is one of that name.
        lone = shape and not shape.source and [axis.text for axis in shape.axes] == ["complex"]
        if shape and (shape.complex or (lone and "complex" not in self.spaces)):
            self.complex.add(name)
            shape = shape if shape.complex else None
        if shape is None or not shape.axes:
            if kind in ("input", "output"):
                self.stated[name] = ("X",) if kind == "input" else ("H",)
        elif shape.source is not None:
            ends = (() if _is_scalar(end) else end for end in (shape.source, shape.axes))
            source, target = (self.axes(shape.per + end) for end in ends)
            blocks = len(shape.per)
            self.signatures[name] = MatrixShape(source[blocks:], target[blocks:], target[:blocks])
            self.matrices.add(name)
        elif kind in WEIGHTS and [axis.text for axis in shape.axes] == ["symmetric"]:
            self.symmetric.add(name)
            self.matrices.add(name)
        else:
            axes = self.axes(shape.axes)
            if kind == "equation" and self.stated.get(name, axes) != axes:
                here, there = spell(axes), spell(self.stated[name])
                message = f"`{name}` is {here} here, but {there} in the header"
                self.report(message, span, "", (self.outputs[name].span, there))
            self.stated[name] = axes

    def _make_static(self, port: Statement) -> None:
        if port.kind != "input":
            self.report("only an input can be static", port.span)
        elif port.name == next(iter(self.declared)):
            advice = "put an input that changes with time before it"
            self.report(
                "the first input cannot be static, as it gives the length", port.span, advice
            )
        else:
            self.statics.append(port.name)

    def _check_assumptions(self) -> None:
        for _, name, span, *_ in self.assumptions:
            if not self.kind(name):
                self.report(f"`{name}` is not declared", span, self.suggest(name, self.declared))
                continue
            value = self.declared[name].value if name in self.declared else None
            is_port = value is not None and value.form == "enter"
            if self.kind(name) in ("equation", "size") and not is_port:
                message = "`assume` is for an input, a parameter or a constant"
                self.report(f"{message}, but {self.describe(name)}", span)
            elif name in self.complex:
                self.report(f"`{name}` is complex, so it cannot be compared", span)

    def _check_targets(self) -> None:
        """Each output needs an equation, and each `init` something that can have a past."""
        for name, weight in self.of_kind(*WEIGHTS).items():
            for holder in (each for each in _prefixes(name) if self.kind(each) in WEIGHTS):
                message = f"`{name}` cannot lie within `{holder}`, since {self.describe(holder)}"
                self.report(message, weight.span, "choose another name")
        for name, output in self.outputs.items():
            if name not in self.declared:
                advice = self.suggest(name, self.of_kind("equation"))
                self.report(f"the output `{name}` has no equation", output.span, advice)
            elif self.kind(name) != "equation":
                message = f"an output needs an equation, but {self.describe(name)}"
                self.report(message, output.span, f"give it another name, and write `y = {name}`")
        for name, init in self.inits.items():
            if name not in self.declared:
                advice = self.suggest(name, self.of_kind("input", "equation"))
                self.report(f"`{name}` is not declared", init.span, advice)
            elif self.kind(name) not in ("input", "equation") or name in self.statics:
                message = f"`init` is for an input or an equation, but {self.describe(name)}"
                self.report(message, init.span)


def advice_for_axis(term: Expression) -> str:
    """For something that stands where the name of a space must."""
    if term.form == "number" and term.number.denominator == 1 and term.number > 1:
        return f"for an axis of this size, declare `size N = {term.number}` and write `N`"
    return ""


def _prefixes(name: str) -> Iterator[str]:
    """`a.b` and `a`, for `a.b.c`."""
    while name := name.rpartition(".")[0]:
        yield name


def _is_scalar(names: tuple[Expression, ...]) -> bool:
    return [name.text for name in names] == ["scalar"]
