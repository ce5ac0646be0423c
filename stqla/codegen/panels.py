"""Writes the products of a fused loop, for one row, with their sums in registers."""

from collections.abc import Iterator
from itertools import count as numbers

from stqla.codegen.forwarding import Forwarder
from stqla.codegen.kernel import Array, Kernel, Operand, Reg
from stqla.schedule.panels import Entries, Panel, Strip
from stqla.schedule.ref import Ref
from stqla.schedule.signature import BYTES

SUMS_IN_FLIGHT = 8  # Two units that take four cycles for a multiply-add need so many to stay busy.
# The most multiply-adds in a term that has no loop, and in the body of a loop.
UNROLLED_TERM, UNROLLED_TURN = 64, 40
FAR_TURN = 16  # Weights from beyond the nearest cache come sooner to a shorter loop.
FLOAT64_DIVISOR = 6  # of those limits. In float64, compile time matters more than speed.
FEWEST_COLUMNS = 4  # for each of a strip's sums


def write_panel(memory: Forwarder, panel: Panel, packed: Reg, step: Reg | None) -> None:
    """If it is given the `step`, it takes the tiles last to first at odd steps, and so begins with
    those that the cache still holds."""
    k, span = memory.k, panel.span
    totals = k.array(panel.tiles * span, vector=True)
    for i in range(totals.size):
        adds = i < len(panel.strips) and panel.strips[i].adds
        totals[i] = memory.load(*_place(panel.strips[i].result)) if adds else 0.0
    turn = UNROLLED_TURN if step is None else FAR_TURN
    for tile in _tiles(k, panel, step):
        weights = packed + tile * (panel.depth * span * k.lanes * BYTES[k.real])
        _write_tile(memory, panel, weights, totals, tile * span, turn)
    for i, strip in enumerate(panel.strips):
        memory.store(totals[i], *_place(strip.result))


def _place(result: Entries) -> tuple[Ref, int, int, int]:
    return result.ref, 0, 1, result.size


def _tiles(k: Kernel, panel: Panel, step: Reg | None) -> Iterator[Reg]:
    if step is None or panel.tiles == 1 or panel.depth * panel.span <= UNROLLED_TURN:
        yield from map(k.integer, range(panel.tiles))
        return
    with k.loop(0, panel.tiles) as tile:
        yield k.where(step % 2, panel.tiles - 1 - tile, tile)


def _write_tile(
    memory: Forwarder, panel: Panel, weights: Reg, totals: Array, first: Reg, turn: int
) -> None:
    """A narrow tile has several sums for each strip, which take the columns in turn."""
    k, span = memory.k, panel.span
    ways = max(min((SUMS_IN_FLIGHT + 2) // span, SUMS_IN_FLIGHT, panel.depth // FEWEST_COLUMNS), 1)
    sums, turns = k.array(ways * span, vector=True), numbers()
    for i in range(sums.size):
        sums[i] = totals[first + i] if i < span else 0.0
    for operand in panel.strips[0].operands:
        for column in _columns(k, operand, span, ways, turn):
            entry, way = memory.load(operand.ref, column), next(turns) % ways * span
            line = weights + column * (span * k.lanes * BYTES[k.real])
            for i in range(span):
                sums[way + i] = k.fma(k.load(line, i * k.lanes, k.real, 1), entry, sums[way + i])
        weights += operand.size * span * k.lanes * BYTES[k.real]
    for i in range(span):
        totals[first + i] = _added([sums[way * span + i] for way in range(ways)])


def _columns(k: Kernel, operand: Entries, span: int, ways: int, turn: int) -> Iterator[Operand]:
    """Drives a Python loop over the columns, whose body is written a few times. A `turn` of the
    kernel's loop has at most so many multiply-adds."""
    width, most = operand.size, unrolled(k, turn) // span
    # A turn takes the number of columns that leaves the fewest outside the loop.
    group = min(range(ways, max(most, ways) + 1, ways), key=lambda n: (width % n, -n))
    looped = 0 if width * span <= unrolled(k, UNROLLED_TERM) else width // group * group
    if looped:
        with k.loop(0, looped, group) as start:
            yield from (start + i for i in range(group))
    yield from range(looped, width)


def unrolled(k: Kernel, most: int) -> int:
    """A limit on what is spelled out, for the kernel's precision."""
    return most if k.real == "f32" else most // FLOAT64_DIVISOR


def write_dot(memory: Forwarder, strip: Strip) -> None:
    """A result of one entry, whose terms lie along the lanes."""
    k, terms = memory.k, []
    for rows, operand in zip(strip.weights, strip.operands, strict=True):
        for start in range(0, operand.size, k.lanes):
            count = min(operand.size - start, k.lanes)
            a, b = (memory.load(each.ref, start, 1, count) for each in (rows, operand))
            terms.append(a * b if count == k.lanes else k.where(k.valid(count), a * b, 0.0))
    total, result = k.reduce("add", _added(terms)), strip.result.ref
    memory.store(total + memory.load(result, 0) if strip.adds else total, result, 0)


def _added(terms: list[Reg]) -> Reg:
    """In pairs, so that few additions wait for each other."""
    half = len(terms) // 2
    return _added(terms[:half]) + _added(terms[half:]) if half else terms[0]
