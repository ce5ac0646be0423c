"""Spells the coordinatewise primitives in Triton, on tiles of float32."""

from collections.abc import Callable
from dataclasses import dataclass
from math import isfinite

from stqla.codegen.kernel import COMPARISONS
from stqla.primitives import PRIMITIVES, Arithmetic, Namespace
from stqla.schedule.plan import Hardware

# Any other function with no rule of its own is libdevice's, as it is in CUDA C.
SPELLINGS = {
    **{op: f"{{}} {PRIMITIVES[op].symbol} {{}}" for op in ("add", "sub", "mul", "div")},
    **{op: f"({{}} {PRIMITIVES[op].symbol} {{}}).to(tl.float32)" for op in COMPARISONS},
    "neg": "-{}",
    "abs": "tl.abs({})",
    "floor": "tl.floor({})",
    "round": "libdevice.rint({})",
    "where": "tl.where({} != 0.0, {}, {})",
}
QUICK = {"sigmoid": "tl.sigmoid({})"}  # within about |x| + 4 ulps, which half precision cannot see
EXACT = {"div": "tl.div_rn({}, {})", "sqrt": "tl.sqrt_rn({})"}  # The usual ones are within 2 ulps.


@dataclass
class TileName(Arithmetic):
    m: "TileMaths"
    name: str


class TileMaths(Namespace):
    """The namespace `m` of the primitives' rules. `let` prints an expression, and names it."""

    def __init__(self, let: Callable[[str], str], hardware: Hardware | None) -> None:
        self.let, self.spellings = let, dict(SPELLINGS)
        if hardware and hardware.half:
            self.spellings |= QUICK
        if hardware and hardware.exact_division:
            self.spellings |= EXACT

    def spell(self, op: str, names: list[str]) -> str:
        return self.apply(op, *(TileName(self, name) for name in names)).name

    def number(self, number: float) -> TileName:
        text = float(number) if isfinite(number) else f'float("{number}")'
        return TileName(self, self.let(f"tl.full((), {text}, tl.float32)"))

    def fmod(self, a: TileName, b: TileName) -> TileName:
        return TileName(self, self.let(f"libdevice.fmod({a.name}, {b.name})"))

    def apply(self, op: str, *operands: TileName | float) -> TileName:
        args = [x if isinstance(x, TileName) else self.number(x) for x in operands]
        names = [arg.name for arg in args]
        if op in self.spellings:
            return TileName(self, self.let(self.spellings[op].format(*names)))
        if rule := PRIMITIVES[op].kernel:
            return rule(self, *args)
        return TileName(self, self.let(f"libdevice.{op}({', '.join(names)})"))
