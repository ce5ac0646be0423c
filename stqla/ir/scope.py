"""What each name in a cell is declared to be."""

import keyword
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from stqla.diagnostics import MOST_SUGGESTIONS, CellError, Diagnostic, Label, Span, fault, suggest
from stqla.ir.nodes import Axes, spell
from stqla.syntax.tree import PORTS, SHAPES, WEIGHTS, CellTree, Expression, Statement

GIVEN_CONSTS = ("layer", "layers")
TIMED = ("input", "equation")  # the kinds of name that have a past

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
    """`source -> target per blocks`, as a matrix's annotation has it."""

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
        for statement in tree.statements:
            if statement.kind not in ("assume", "space"):
                self._declare(statement)
        self.rank = {name: place for place, name in enumerate(self.declared)}
        self.weights = self.of_kind(*WEIGHTS)
        self.assumptions = tree.of_kind("assume")
        self.instances = tree.instances
        # Each space and where it first appears, in the order that inferred axes take.
        self.spaces = {name: size.span for name, size in tree.spaces().items()}
        # The spaces of an instance that share their names with its parameters or equations.
        self.shadowed = {each.name: each for each in tree.of_kind("space")}

        # What the annotations say.
        self.statics: list[str] = []
        self.complex: set[str] = set()
        self.stated: dict[str, Axes] = {}  # the axes of all but matrices
        self.signatures: dict[str, MatrixShape] = {}
        self.symmetric: set[str] = set()
        self.matrices: set[str] = set()  # `Lookup` adds each name that stands left of `@`.
        for statement in (*self.outputs.values(), *self.declared.values()):
            self._annotate(statement)
        self._check_targets()
        self._check_assumptions()

    def report(self, message: str, span: Span, help: str = "", *labels: Label) -> None:
        self.faults.append(Diagnostic(message, span, help, labels))

    def raise_faults(self) -> None:
        if self.faults:
            raise CellError(*self.faults)

    def of_kind(self, *kinds: str) -> dict[str, Statement]:
        return {name: found for name, found in self.declared.items() if found.kind in kinds}

    def kind(self, name: str) -> str:
        """What the name means in an expression, or "" if it is not declared."""
        if name in self.declared:
            return self.declared[name].kind
        return "size" if name in self.spaces else "const" if name in GIVEN_CONSTS else ""

    def describe(self, name: str) -> str:
        kind = "a static input" if name in self.statics else _KINDS[self.kind(name)]
        return f"`{name}` is {kind}"

    def instance_of(self, name: str) -> str:
        """The prefix of the innermost instance that holds a name, such as `u.`, or else nothing."""
        return next((f"{each}." for each in _prefixes(name) if each in self.instances), "")

    def suggest(self, name: str, known: Iterable[str]) -> str:
        return suggest(name, known) if len(self.faults) < MOST_SUGGESTIONS else ""

    def axes(self, names: tuple[Expression, ...]) -> Axes:
        """The spaces that some terms name. It reports any that is faulty, and leaves it out."""
        if _is_only(names, "scalar"):
            return ()
        found: list[str] = []
        for name in names:
            if name.form not in ("name", "given"):
                self.faults += _not_an_axis(name).faults
            elif name.text not in self.spaces:
                advice = self.suggest(name.text, [*self.spaces, *SHAPES])
                if name.text in SHAPES:
                    advice = "it is a whole shape, as in `param s: scalar` or `param V: symmetric`"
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
        table, twice = {
            "output": (self.outputs, "is an output twice"),
            "init": (self.inits, "has two `init` statements"),
        }.get(kind, (self.declared, "is defined twice"))
        if name in table:
            self.report(f"`{name}` {twice}", span, "", (table[name].span, "first here"))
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
        if kind == "size" and name in SHAPES:
            self.report(f"`{name}` is a shape, so it cannot name a space", span)

    def _annotate(self, statement: Statement) -> None:
        kind, name, span = statement[:3]
        if not (shape := statement.port_shape if kind in PORTS else statement.shape):
            return
        if shape.static:
            self._make_static(statement)
        if shape.complex:
            self.complex.add(name)
        is_lone = _is_only(shape.axes, "complex") and not (shape.complex or shape.source)
        if is_lone and "complex" not in self.spaces:
            self.complex.add(name)  # `param a: complex` leaves the axes to inference.
        elif shape.source:
            ends = (() if _is_only(end, "scalar") else end for end in (shape.source, shape.axes))
            source, target = (self.axes(shape.per + end) for end in ends)
            blocks = len(shape.per)
            self.signatures[name] = MatrixShape(source[blocks:], target[blocks:], target[:blocks])
            self.matrices.add(name)
        elif kind in WEIGHTS and _is_only(shape.axes, "symmetric"):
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
        if self.rank[port.name] == 0:
            message = "the first input cannot be static, as it gives the length"
            self.report(message, port.span, "put an input that changes with time before it")
        else:
            self.statics.append(port.name)

    def _check_assumptions(self) -> None:
        for _, name, span, *_ in self.assumptions:
            if not self.kind(name):
                self.report(f"`{name}` is not declared", span, self.suggest(name, self.declared))
                continue
            value = self.declared[name].value if name in self.declared else None
            is_port = value and value.form == "enter"  # An instance's input is an equation.
            if self.kind(name) in ("equation", "size") and not is_port:
                message = "`assume` is for an input, a parameter or a constant"
                self.report(f"{message}, but {self.describe(name)}", span)
            elif name in self.complex:
                self.report(f"`{name}` is complex, so it cannot be compared", span)

    def _check_targets(self) -> None:
        """Each output needs an equation, and each `init` something that can have a past."""
        for name, weight in self.weights.items():
            for holder in (each for each in _prefixes(name) if each in self.weights):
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
                advice = self.suggest(name, self.of_kind(*TIMED))
                self.report(f"`{name}` is not declared", init.span, advice)
            elif self.kind(name) not in TIMED or name in self.statics:
                message = f"`init` is for an input or an equation, but {self.describe(name)}"
                self.report(message, init.span)


def check_axis(term: Expression) -> Expression:
    """Raises unless the term can be the name of one space."""
    if term.form not in ("name", "given") or term.text == "scalar":
        raise _not_an_axis(term)
    return term


def _not_an_axis(term: Expression) -> CellError:
    is_size = term.form == "number" and term.number.denominator == 1 and term.number > 1
    advice = f"for an axis of this size, declare `size N = {term.number}` and write `N`"
    return fault("expected the name of a space", term.span, advice if is_size else "")


def _prefixes(name: str) -> Iterator[str]:
    """`a.b` and `a`, for `a.b.c`."""
    while name := name.rpartition(".")[0]:
        yield name


def _is_only(names: tuple[Expression, ...], word: str) -> bool:
    return [name.text for name in names] == [word]
