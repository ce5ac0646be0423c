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
from stqla.targets.cpu.frozen.fields import CLOCK, WORD, stream_slots

# A line with more steps or more entries than this takes longer to copy than a call should.
SHORT_STEPS, SHORT_ENTRIES = 64, 1024
LONGEST_PIECE = 4096  # steps


class OpenedProgram(NamedTuple):
    """A program whose long lines have become inputs and outputs. That breaks up the tensors of
    their names, so each other state of those names has a port of its own too."""

    program: Program
    homes: dict[str, Value]  # for each new port's name, the state that it stands for

    @property
    def lines(self) -> dict[str, int]:
        """The length of each long line, by the name of its input and of its output."""
        return {name: past.label.length for name, past in self.homes.items() if _is_long(past)}


def open_lines(program: Program) -> OpenedProgram:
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
    return OpenedProgram(replace(program, inputs=inputs, outputs=outputs, states=states), homes)


def capacity(length: int) -> int:
    """The steps in a line's ring. The oldest one lies at the clock, modulo this."""
    return length + min(length, LONGEST_PIECE)


def in_pieces(name: str, run: str, signature: Signature, lines: dict[str, int]) -> Kernel:
    """A kernel that takes a call's fields, and calls `run` with those of each piece in turn.
    In the call's own fields, the address of a line is that of its whole ring."""
    k, slots = Kernel(name, "f32", 1), stream_slots(signature)
    (address,) = k.declare("fields")
    fields, done = k.array(len(slots), "int"), k.array(1, "int")
    with k.loop(0, len(slots)) as i:
        fields[i] = k.load(address, i, "i64")
    steps, clock, done[0] = fields[slots[STEPS]], fields[slots[CLOCK]], 0
    longest = min(LONGEST_PIECE, *lines.values())
    # In any stretch of that many steps, each end of each line comes to its ring's end at most once.
    most_pieces = (steps // longest + 1) * (2 * len(lines) + 1)
    with k.loop(0, most_pieces), k.when(k.lt(done[0], steps)):
        now, piece = clock + done[0], k.min(steps - done[0], longest)
        for slot, port in enumerate(signature.ports):
            if port.role is Role.SEQUENCE:
                step = done[0]
                if length := lines.get(port.name):
                    is_written = slot >= len(signature.reads)
                    step = (now + (length if is_written else 0)) % capacity(length)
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
