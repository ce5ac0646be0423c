"""Converts between float32 and the bits of "bf16" or "f16", rounding to nearest even, and
multiplies pairs of bfloat16 numbers.

Where the processor has no `native` instruction for it, LLVM would call a library that may be
missing. So those conversions are spelled out in integer arithmetic.
"""

from stqla.targets.cpu.assembly import Assembly, type_of

REBIAS = (127 - 15) << 23  # takes an exponent of f16 to one of float32
DROPPED = 13  # bits of float32's significand that f16 lacks
F16_INFINITY, F16_NAN, F16_SMALLEST_NORMAL, BF16_NAN = 0x7C00, 0x7E00, 0x0400, 0x7FC0


def widen(a: Assembly, half: str, dtype: str, native: bool) -> str:
    if dtype == "f16" and native:
        return a.convert("fpext", a.convert("bitcast", half, "half"), "float")
    bits = a.convert("zext", half, "i32")
    if dtype == "bf16":
        return a.convert("bitcast", a.binary("shl", bits, 16), "float")
    size, sign = a.binary("and", bits, 0x7FFF), a.binary("and", bits, 0x8000)
    wide = a.binary("add", a.binary("shl", size, DROPPED), REBIAS)
    # An exponent of all ones must stay all ones, and a subnormal number counts units of 2⁻²⁴.
    wide = a.select(a.binary("icmp sge", size, F16_INFINITY), a.binary("add", wide, REBIAS), wide)
    small = a.convert(
        "bitcast", a.binary("fmul", a.convert("sitofp", size, "float"), 2**-24), "i32"
    )
    wide = a.select(a.binary("icmp slt", size, F16_SMALLEST_NORMAL), small, wide)
    return a.convert("bitcast", a.binary("or", wide, a.binary("shl", sign, 16)), "float")


def narrow(a: Assembly, x: str, dtype: str, native: bool) -> str:
    if dtype == "f16" and native:
        return a.convert("bitcast", a.convert("fptrunc", x, "half"), "i16")
    bits, is_nan = a.convert("bitcast", x, "i32"), a.binary("fcmp uno", x, x)
    if dtype == "bf16":
        return a.convert("trunc", a.select(is_nan, BF16_NAN, _round_off(a, bits, 16)), "i16")
    size = a.binary("and", bits, 0x7FFFFFFF)
    real, sign = a.convert("bitcast", size, "float"), a.binary("xor", bits, size)
    half = _round_off(a, a.binary("sub", size, REBIAS), DROPPED)
    half = a.select(a.binary("icmp sgt", half, F16_INFINITY), F16_INFINITY, half)
    # The last bit of a sum with 0.5 is worth 2⁻²⁴, so the addition rounds to a subnormal's units.
    small = a.binary("and", a.convert("bitcast", a.binary("fadd", real, 0.5), "i32"), 0xFFFF)
    half = a.select(is_nan, F16_NAN, a.select(a.binary("fcmp olt", real, 2**-14), small, half))
    return a.convert("trunc", a.binary("or", half, a.binary("lshr", sign, 16)), "i16")


def pair(a: Assembly, x: str, y: str, dot: str | None) -> str:
    """Each lane gets x's bfloat16 in its low half, and y's in its high half."""
    if dot:  # A processor with the dot product can also round.
        x, y = (a.convert("bitcast", a.convert("fptrunc", v, "bfloat"), "i16") for v in (x, y))
    else:
        x, y = (narrow(a, v, "bf16", False) for v in (x, y))
    both = a.shuffle([i // 2 + i % 2 * a.lanes for i in range(2 * a.lanes)], x, y)
    return a.put(a.like(x, "float"), f"bitcast {both} to {a.like(x, 'float')}")


def dot_pairs(a: Assembly, x: str, y: str, total: str, dot: str | None) -> str:
    """Uses the intrinsic `dot` if there is one. Unlike the fallback, that takes denormals as 0."""
    if dot:
        type = f"<{2 * a.lanes} x bfloat>"
        x, y = (a.put(type, f"bitcast {v} to {type}") for v in (x, y))
        return a.call(type_of(total), dot, total, x, y)
    x, y = (a.convert("bitcast", v, "i32") for v in (x, y))
    for op, bits in ("and", -1 << 16), ("shl", 16):  # the high halves, and then the low ones
        left, right = (a.convert("bitcast", a.binary(op, v, bits), "float") for v in (x, y))
        total = a.binary("fadd", total, a.binary("fmul", left, right))
    return total


def _round_off(a: Assembly, bits: str, dropped: int) -> str:
    """Shifts right, rounding to the nearest, and on a tie to the even."""
    odd = a.binary("and", a.binary("lshr", bits, dropped), 1)
    nearly_half = (1 << dropped - 1) - 1
    return a.binary("lshr", a.binary("add", a.binary("add", bits, nearly_half), odd), dropped)
