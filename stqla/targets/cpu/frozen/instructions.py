"""The instructions that read narrow weights. In the kernel IR, their operands pass for float32."""

from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

from stqla.codegen.kernel import Kernel, Reg
from stqla.targets.cpu.assembly import Assembly, suffix, type_of
from stqla.targets.cpu.processor import Processor

# LLVM does not always list the dot product among the features of the ARM cores that have it.
DOT_ARM_CORES = ("apple-m", "neoverse-", "cortex-a76", "cortex-a78", "cortex-x")


class ByteDot(NamedTuple):
    """How a processor adds, to the int32 in each lane, the four products of its bytes in a vector
    of weights and in an operand."""

    spelling: Callable[[Assembly, str, str, str], str]
    lanes: int
    offset: int = 0  # that must be added to the weights, to make them unsigned
    saturates: bool = False  # whether each two neighbours' products must add up within int16

    def __call__(self, k: Kernel, total: Reg, weights: Reg, operand: Reg) -> Reg:
        return _spelled(k, self.spelling, total, weights, operand)


def byte_dot(processor: Processor) -> ByteDot:
    features = processor.features
    if "+avx512vnni" in features or "+avxvnni" in features:
        return ByteDot(_vnni, 16 if "+avx512vnni" in features else 8, offset=128)
    if "+avx2" in features:
        return ByteDot(_avx2, 8, offset=128, saturates=True)
    if processor.is_arm and ("+dotprod" in features or processor.name.startswith(DOT_ARM_CORES)):
        return ByteDot(_neon, 4)
    return ByteDot(_portable, 4)


def neighbours(k: Kernel, vector: Reg) -> Reg:
    """Each even lane changes places with the next."""
    order = [lane ^ 1 for lane in range(k.lanes)]
    return _spelled(k, lambda a, x: a.shuffle(order, x), vector)


def largest_size(k: Kernel, vectors: list[Reg]) -> Reg:
    """The largest absolute value in any lane. Compared as integers, a NaN is larger than all."""

    def spelling(a: Assembly, *xs: str) -> str:
        sizes = [a.binary("and", _as(a, x, "i32"), 0x7FFFFFFF) for x in xs]
        type = type_of(sizes[0])
        most = reduce(partial(a.call, type, f"llvm.smax.{suffix(type)}"), sizes)
        return a.convert(
            "bitcast", a.call("i32", f"llvm.vector.reduce.smax.{suffix(type)}", most), "float"
        )

    return k.emit("spelled", vectors, "real", False, spelling=spelling)


def bfloat16_pair(k: Kernel, pairs: Reg) -> list[Reg]:
    """The numbers in the lower half of each lane, and those in the upper half."""

    def half(op: str, by: int) -> Callable[..., str]:
        return lambda a, x: _as(a, a.binary(op, _as(a, x, "i32"), by), "float")

    return [_spelled(k, half("shl", 16), pairs), _spelled(k, half("and", -1 << 16), pairs)]


def store_low_bytes(k: Kernel, vector: Reg, address: Reg) -> None:
    """Stores the lowest byte of each lane, side by side."""

    def spelling(a: Assembly, x: str, at: str) -> str:
        low = a.convert("trunc", _as(a, x, "i32"), "i8")
        return a.put("void", f"store {low}, {a.convert('inttoptr', at, 'ptr')}, align 1")

    k.do("spelled", [vector, address], spelling=spelling)


def _spelled(k: Kernel, spelling: Callable[..., str], *args: Reg) -> Reg:
    return k.emit("spelled", list(args), "real", True, spelling=spelling)


def _as(a: Assembly, x: str, element: str) -> str:
    """The bits of a vector, or of a scalar in every lane, as other elements."""
    type = f"<{a.lanes * {'i8': 4, 'i16': 2}.get(element, 1)} x {element}>"
    return a.put(type, f"bitcast {a.repeat(x, x[0] != '<')} to {type}")


def _accumulated(a: Assembly, total: str, sums: str) -> str:
    return _as(a, a.binary("add", _as(a, total, "i32"), sums), "float")


def _vnni(a: Assembly, *operands: str) -> str:
    words = [_as(a, x, "i32") for x in operands]
    name = f"llvm.x86.avx512.vpdpbusd.{32 * a.lanes}"
    return _as(a, a.call(type_of(words[0]), name, *words), "float")


def _neon(a: Assembly, total: str, x: str, y: str) -> str:
    operands = _as(a, total, "i32"), _as(a, x, "i8"), _as(a, y, "i8")
    return _as(a, a.call("<4 x i32>", "llvm.aarch64.neon.sdot.v4i32.v16i8", *operands), "float")


def _avx2(a: Assembly, total: str, x: str, y: str) -> str:
    pairs = a.call("<16 x i16>", "llvm.x86.avx2.pmadd.ub.sw", _as(a, x, "i8"), _as(a, y, "i8"))
    ones = "<16 x i16> splat (i16 1)"
    return _accumulated(a, total, a.call("<8 x i32>", "llvm.x86.avx2.pmadd.wd", pairs, ones))


def _portable(a: Assembly, total: str, x: str, y: str) -> str:
    def halves(vector: str, bits: int) -> list[str]:
        """The signed lower and upper half of each element."""
        vector, shift = _as(a, vector, f"i{bits}"), f"splat (i{bits} {bits // 2})"
        raised = a.put(type_of(vector), f"shl {vector}, {shift}")
        return [a.put(type_of(vector), f"ashr {each}, {shift}") for each in (raised, vector)]

    low, high = (a.binary("mul", *pair) for pair in zip(halves(x, 16), halves(y, 16), strict=True))
    return _accumulated(a, total, a.binary("add", *halves(a.binary("add", low, high), 32)))
