"""A stage of a random cell that follows no pattern: any operation may read any other."""

from collections.abc import Callable

from stqla.ir.nodes import Axes, spell
from stqla.testing.writer import RandomCell, Section

MOST_AXES = 3
DEPTH = 3


def tangled(c: RandomCell) -> str:
    tangle = _Tangle(c)
    axes = tangle.widened(tangle.widened(c.pick((("H",), ()))))
    s = c.state(spell(axes))
    if c.allowed.dense:
        tangle.sources.append((f"(0.25 * {c.past(s)})", axes))
    value = tangle.value(axes, DEPTH)
    new = f"tanh({value} + {c.project(spell(axes))})"
    c.define(f"0.5 * {new} + 0.25 * {s}[t-1]", f"{s}: {spell(axes)}")
    return c.define(f"{c.param(f'{spell(axes)} -> H')} @ {s}")


def _without(axes: Axes, dropped: Axes) -> Axes:
    return tuple(axis for axis in axes if axis not in dropped)


class _Tangle:
    """Each form takes the axes that it must give, and how deep its operands may be.

    It gives "" if it cannot give those. Its slope in its operands is about 1 at most.
    """

    def __init__(self, c: RandomCell) -> None:
        self.c = c
        self.small = [c.size("K"), c.size("K")]  # Any other space may grow with H.
        self.parts: dict[str, list[Axes]] = {}  # of each space that is the sum of others
        self.sources: list[tuple[str, Axes]] = []  # values that any leaf may read
        self.complex = False  # whether the value in hand may be complex

    def value(self, axes: Axes, depth: int) -> str:
        forms: list[Callable[[Axes, int], str]] = [self.combined, self.delayed, self.reshaped]
        forms += [self.piece, self.reduced, self.window, self.product, self.joined_product]
        forms += [self.mixed]
        if not self.complex:
            forms += [self.activated, self.solved, self.gradient]
            forms += [self.real_part] * self.c.allowed.complex
        if len(axes) == 1 and axes[0] in self.parts and not self.c.sometimes():
            return self.named(self.join(self.parts[axes[0]], depth - 1), axes)
        return (depth > 0 and self.c.pick(forms)(axes, depth - 1)) or self.leaf(axes)

    def leaf(self, axes: Axes) -> str:
        c = self.c
        if self.sources and not c.coin():
            return self.fitted(*c.pick(self.sources), axes)
        if c.sometimes():
            return f"(-{c.param('complex ' * self.complex + spell(axes))})"
        if c.sometimes(c.static):
            return f"({c.from_static(spell(axes))})"
        real = c.project(spell(axes))
        return f"complex({real}, {c.project(spell(axes))})" if c.sometimes(self.complex) else real

    def fitted(self, value: str, own: Axes, axes: Axes) -> str:
        """The value, averaged and broadcast until it has these axes."""
        if extra := _without(own, axes):
            value = f"mean({value}, {', '.join(extra)})"
        return f"({value} * {self.c.gate(spell(axes))})" if _without(axes, own) else value

    def named(self, value: str, axes: Axes) -> str:
        name = self.c.name("v")
        self.c.define(value, f"{name}: {spell(axes)}")
        return name

    def some(self, axes: Axes) -> Axes:
        """Any of the axes, in any order."""
        kept = tuple(axis for axis in axes if not self.c.coin())
        return kept[::-1] if self.c.sometimes() else kept

    def widened(self, axes: Axes) -> Axes:
        """Perhaps with one more. Only one axis of a value may grow with H."""
        options = [*self.small[:3], *["H"] * (not _without(axes, (*self.small,)))]
        free = _without((*options,), axes)
        if not free or len(axes) >= MOST_AXES or self.c.sometimes():
            return axes
        return self.c.pick(((*axes, new := self.c.pick(free)), (new, *axes)))

    def space(self, *parts: Axes) -> str:
        """A new space, with as many entries as these have together."""
        size = " + ".join(" * ".join(axes) or "1" for axes in parts)
        name = self.c.declare("size", "Z", f" = {size}")
        if len(parts) == 1 and len(parts[0]) < 2 and not _without(parts[0], (*self.small,)):
            self.small.append(name)
        if len(parts) > 1 and all(len(axes) < 2 for axes in parts):
            self.parts[name] = list(parts[::-1] if self.c.sometimes() else parts)
        return name

    def vector(self) -> Axes:
        """One axis, or none."""
        return self.widened(())

    def join(self, parts: list[Axes], depth: int) -> str:
        return f"[{', '.join(self.value(axes, depth) for axes in parts)}]"

    def activated(self, axes: Axes, depth: int) -> str:
        return f"({self.c.activate(self.value(axes, depth))})"

    def combined(self, axes: Axes, depth: int) -> str:
        some = self.some(axes)
        if some and _without(axes, some) and self.c.sometimes():
            return f"(outer({self.value(some, depth)}, {self.value(_without(axes, some), 0)}) / 2)"
        product = "{} * {} / 2" if axes else "dot({}, {}) / 2"
        form = self.c.pick(("({} + {}) / 2", "{1} - {0} / 2", product))
        return f"({form.format(self.value(axes, depth), self.value(some, depth))})"

    def delayed(self, axes: Axes, depth: int) -> str:
        return self.c.past(self.named(self.value(axes, depth), axes))

    def reshaped(self, axes: Axes, depth: int) -> str:
        target = self.some(axes)
        if self.c.sometimes():
            source = target[::-1]
        elif self.c.sometimes():
            source = tuple(self.space((axis,)) for axis in target[::-1])
        else:
            source = (self.space(target),)
        if not source or len(axes) - len(target) + len(source) > MOST_AXES:
            return ""
        operand = self.value(_without(axes, target) + source, depth)
        return f"reshape({operand}, {spell(source)} -> {spell(target)})"

    def piece(self, axes: Axes, depth: int) -> str:
        c, place, parts = self.c, self.c.pick((0, 1, 2)), [self.vector(), self.vector()]
        parts.insert(place, axes)
        names = [c.name("v") for _ in parts]
        whole = self.value((self.space(*parts),), depth)
        c.define(f"split({whole}, {', '.join(map(spell, parts))})", ", ".join(names))
        others = [self.fitted(*each, axes) for each in zip(names, parts, strict=True)]
        return f"(({' + '.join(others)}) / 2)"

    def reduced(self, axes: Axes, depth: int) -> str:
        wide = self.widened(axes)
        forms = ["mean({0}, {1})", "at({0}, {1}, 0)", "at({0}, {1}, {1} - 1)", "dot"]
        forms += ["amax({0}, {1})"] * (not self.complex)
        for axis in _without(wide, axes):
            if (form := self.c.pick(forms)) == "dot":
                other = self.value((axis, *self.some(axes)), 0)
                return f"(dot({self.value(wide, depth)}, {other}, {axis}) / {axis})"
            return form.format(self.value(wide, depth), axis)
        return ""

    def window(self, axes: Axes, depth: int) -> str:
        for axis in filter(self.small.__contains__, self.some(axes)):
            return f"window({self.value(_without(axes, (axis,)), depth)}, {axis})"
        return ""

    def mixed(self, axes: Axes, depth: int) -> str:
        forms = ["(cumsum({0}, {1}) / {1})", *["softmax({0}, {1})"] * (not self.complex)]
        for axis in self.some(axes):
            return self.c.pick(forms).format(self.value(axes, depth), axis)
        return "" if axes else f"cumsum({self.value(axes, depth)})"

    def matrix(self, source: Axes, target: Axes, per: Axes = ()) -> str:
        c = self.c
        kind = "complex " * c.sometimes(self.complex)
        blocks = f" per {spell(per)}" * bool(per)
        matrix = c.param(f"{kind}{spell(source)} -> {spell(target)}{blocks}")
        if c.sometimes():
            other = c.param(f"{spell(target)} -> {spell(source)}{blocks}")
            return f"({matrix} * cos({other}.T))"
        return matrix

    def product(self, axes: Axes, depth: int) -> str:
        target = self.some(axes)
        rest = _without(axes, target)
        source = _without(self.widened(rest), rest)
        per = rest[:1] if source and target and self.c.sometimes() else ()
        if not source and not target:
            return ""
        return f"({self.matrix(source, target, per)} @ {self.value(rest + source, depth)})"

    def joined_product(self, axes: Axes, depth: int) -> str:
        parts = [self.vector() for _ in range(self.c.pick((2, 3)))]
        return f"({self.matrix((self.space(*parts),), axes)} @ {self.join(parts, depth)})"

    def solved(self, axes: Axes, depth: int) -> str:
        for m in filter(self.small.__contains__, self.some(axes)):
            n, rest = self.space((m,)), _without(axes, (m,))
            entries = self.value((n, m, *self.some(rest)[:1]), depth)
            matrix = f"2 * {self.named('identity', (n, m))} + tanh({entries}) / {m}"
            return f"solve({matrix}, {self.value((n, *rest), depth)}, {n} -> {m})"
        return ""

    def gradient(self, axes: Axes, depth: int) -> str:
        v = self.named(self.value(axes, depth), axes)
        self.sources.append((v, axes))
        loss = f"cos(({self.value(axes, depth + 1)} + {v}) / 2)"
        self.sources.pop()
        return f"tanh(grad({loss}, {v}))"

    def real_part(self, axes: Axes, depth: int) -> str:
        self.complex = True
        value = self.value(axes, depth + 1)
        self.complex = False
        return f"real(complex(0.6, 0.8) * {value})"


STAGES = [Section(tangled, ("several_axes",))] * 3  # It has far more to draw than any other stage.
