"""Keeps long delay lines in rings that outlast a call, so that no call copies them.

The program reads such a line as one more input, and writes it as one more output. A call runs in
pieces, which read nothing that they write and do not pass the end of any ring.
"""

from dataclasses import replace
from typing import NamedTuple

from stqla.codegen.frame import STEPS, Field
from stqla.codegen.kernel import Kernel
from stqla.schedule.signature import Role, Signature
from stqla.step.program import Program, rebuild
from stqla.step.value import Label, Value, count
from stqla.targets.cpu.frozen.matrices import WORD
from stqla.targets.cpu.frozen.products import CLOCK, stream_fields

# A line with more steps or more entries than this takes longer to copy than a call should.
SHORT_STEPS, SHORT_ENTRIES = 64, 1024
LONGEST_PIECE = 4096  # steps


class Opened(NamedTuple):
    """A program with no long lines. All other states of their names have a port each."""

    program: Program
    homes: dict[str, Value]  # for each new port's name, the state that it stands for

    @property
    def lines(self) -> dict[str, int]:
        """The length of each long line, by the name of its input and of its output."""
        return {name: past.label.length for name, past in self.homes.items() if _is_long(past)}


def open_lines(program: Program) -> Opened:
    names = [name for name, pasts in program.entries.items() if any(map(_is_long, pasts))]
    pasts = [past for name in names for past in program.entries[name]]
    homes = {f"#state{i}": past for i, past in enumerate(pasts)}
    ports = {}
    for name, past in homes.items():
        op, length = ("input", 1) if _is_long(past) else ("past", past.label.length)
        ports[past] = replace(past, op=op, label=Label("named", name, length, length))
    new = program.mapped(lambda value, args: ports.get(value) or rebuild(value, args))
    lines = [*filter(_is_long, pasts)]
    outputs = {name: new[value] for name, value in program.outputs.items()}
    outputs |= {new[line].label.name: new[program.states[line]] for line in lines}
    states = {new[past]: new[value] for past, value in program.states.items() if past not in lines}
    inputs = *program.inputs, *map(new.__getitem__, lines)
    return Opened(replace(program, inputs=inputs, outputs=outputs, states=states), homes)


def capacity(length: int) -> int:
    """The steps in a line's ring. The oldest one lies at the clock, modulo this."""
    return length + min(length, LONGEST_PIECE)


def in_pieces(name: str, run: str, signature: Signature, lines: dict[str, int]) -> Kernel:
    """A kernel that takes a call's fields, in which each line's address is that of its ring."""
    k, slots = Kernel(name, "f32", 1), {f: i for i, f in enumerate(stream_fields(signature))}
    (address,) = k.declare("fields")
    fields, done = k.array(len(slots), "int"), k.array(1, "int")
    with k.loop(0, len(slots)) as i:
        fields[i] = k.load(address, i, "i64")
    steps, clock, done[0] = fields[slots[STEPS]], fields[slots[CLOCK]], 0
    longest = min(LONGEST_PIECE, *lines.values())
    # In any stretch of that many steps, each end of each line comes to its ring's end at most once.
    with k.loop(0, (steps // longest + 1) * (2 * len(lines) + 1)), k.when(k.lt(done[0], steps)):
        now, piece = clock + done[0], k.min(steps - done[0], longest)
        for slot, port in enumerate(signature.ports):
            if port.role is Role.SEQUENCE:
                step = done[0]
                if length := lines.get(port.name):
                    step = (now + length * (slot >= len(signature.reads))) % capacity(length)
                    piece = k.min(piece, capacity(length) - step)
                at, stride = slots[Field("at", slot)], fields[slots[Field("step", slot)]]
                fields[at] = k.load(address, at, "i64") + step * stride * WORD
        fields[slots[STEPS]], fields[slots[CLOCK]] = piece, now
        k.call(run, fields.address())
        done[0] = done[0] + piece
    return k


def _is_long(past: Value) -> bool:
    length = past.label.length
    return past.is_line and (length > SHORT_STEPS or length * count(past.axes) > SHORT_ENTRIES)
