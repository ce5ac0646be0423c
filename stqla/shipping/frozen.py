"""The part of a stream that its copies share, and the binding of one call to it."""

from array import array
from collections.abc import Sequence
from dataclasses import replace
from math import prod

import numpy as np
import torch

from stqla import compiler
from stqla.codegen.frame import Field
from stqla.nn.module import Recurrent
from stqla.runtime import reference
from stqla.schedule.signature import Role
from stqla.shipping.arrays import BlockLayout
from stqla.shipping.locks import new_lock
from stqla.shipping.snapshot import snapshot
from stqla.shipping.state import Entries, StreamState
from stqla.step.program import Program
from stqla.step.value import count
from stqla.targets.cpu.frozen.entry import Entry, address_of, make_entry
from stqla.targets.cpu.frozen.fields import CLOCK
from stqla.targets.cpu.frozen.launcher import FrozenCode, RowsAt, StreamScratch
from stqla.targets.cpu.frozen.lines import open_lines
from stqla.targets.cpu.frozen.target import FrozenTarget
from stqla.targets.rounding import Format

DRAWS = {"normal": torch.randn, "uniform": torch.rand}


class FrozenModule:
    """A snapshot, compiled and packed. The code has the weights now, so `shot` keeps only those
    that its `start` reads."""

    def __init__(self, module: Recurrent, batch: int, format: Format) -> None:
        shot = snapshot(module, format)
        self.batch, self.batch_first, self.flatten = batch, module.batch_first, module.flatten
        self.state_form = getattr(module, "_state_form", None)
        self.opened = open_lines(shot.program)

        def load(program: Program, lines: dict[str, int]) -> FrozenCode:
            target = FrozenTarget(format, lines, one_row=batch == 1)
            return FrozenCode(*compiler.build(program, target, compiler.Task()), shot.weights)

        self.main = load(self.opened.program, self.opened.lines)
        self.prelude = load(shot.prelude, {}) if shot.prelude else None
        names = [value.label.name for value in shot.start.parameters] if shot.start else []
        self.shot = replace(shot, weights={name: shot.weights[name] for name in names})
        ports = zip(shot.program.inputs, self.main.signature.reads, strict=False)
        # For the port of each draw: what makes it, and its entries for one step of one row.
        self.draws = {
            port.name: (DRAWS[shot.noise[value.label.name].kind], count(value.axes))
            for value, port in ports
            if value.label.role == "noise"
        }

    def noise(self, block: BlockLayout) -> list[np.ndarray]:
        """It is drawn just as the module draws it, so a seed gives the same numbers."""
        return [
            draw((*block.lead, width), dtype=torch.float32, device="cpu").numpy()
            for draw, width in self.draws.values()
        ]

    def starts(self, xs: Sequence[np.ndarray]) -> Entries:
        """The entries whose `init` reads the static ones among these inputs, for all rows."""
        shot, named = self.shot, dict(zip(self.shot.inputs, xs, strict=True))
        assert shot.start
        statics = (
            named[value.label.name].reshape(1, self.batch, -1) for value in shot.start.inputs
        )
        tensors = [torch.from_numpy(each.copy()) for each in (*statics, *shot.weights.values())]
        with torch.autocast("cpu", enabled=False):
            steps = reference.run(shot.start, tensors, reverse=False)
        entries = {}
        for key, (step,) in zip(shot.start.outputs, steps, strict=True):
            repeats = shot.state[key].size // step.shape[1]
            entries[key] = np.tile(step.numpy(), repeats).reshape(-1, *shot.state[key].shape)
        return entries


class StreamMemory:
    """All that the calls of one stream write, and the lock that they take turns by."""

    def __init__(self, frozen: FrozenModule) -> None:
        self._frozen, self._work, self.lock = frozen, StreamScratch(), new_lock()
        self.state = StreamState(frozen.shot, frozen.opened, frozen.main.signature, frozen.batch)
        held = frozen.prelude.signature.writes if frozen.prelude else ()
        # The prelude's results, which the main program reads at every step.
        self._held = {p.name: np.empty((frozen.batch, *p.shape), np.float32) for p in held}
        self._unread = array("q", [0])  # the field of a static input that only `init`s read

    def bind(self, block: BlockLayout, xs: Sequence[np.ndarray]) -> Entry:
        """An entry for checked inputs that are laid out as these are, followed by their noise."""
        frozen, shot = self._frozen, self._frozen.shot
        given = dict(zip(shot.inputs, xs, strict=True))
        for name, (_, width) in frozen.draws.items():
            given[name] = np.empty((*block.lead, width), np.float32)
        codes = [*filter(None, (frozen.prelude, frozen.main))]
        runs = [(code.address, self._fields(code, block, given)) for code in codes]

        def field(name: str, is_input: bool) -> int:
            """Where an entry must write the address of the array of this name."""
            for code, (_, fields) in zip(codes, runs, strict=True):
                for slot, port in enumerate(code.signature.ports):
                    is_read = slot < len(code.signature.reads)
                    if (port.role, port.name, is_read) == (Role.SEQUENCE, name, is_input):
                        return code.address_in(fields, Field("at", slot))
            return address_of(self._unread)

        inputs = [(field(name, True), x) for name, x in given.items()]
        outputs = [
            (field(name, False), block.lead + ((prod(own),) if frozen.flatten else own))
            for name, own in shot.outputs.items()
        ]
        clock = frozen.main.address_in(runs[-1][1], CLOCK)
        return make_entry(runs, inputs, outputs, self.lock, self.state.status, clock, block.steps)

    def _fields(self, code: FrozenCode, block: BlockLayout, given: dict[str, np.ndarray]) -> array:
        frozen, places = self._frozen, {}
        for slot, port in enumerate(code.signature.ports):
            if port.role is Role.WEIGHT:
                continue
            if port.role is Role.STATE or port.name in frozen.opened.lines:
                places[slot] = self.state.place(port.name)
            elif port.name in self._held:
                places[slot] = RowsAt(0, port.shape[0], self._held[port.name].ctypes.data)
            elif slot < len(code.signature.reads):
                is_static = port.name in frozen.shot.cell.statics
                places[slot] = block.place(given[port.name].strides, is_static)
            else:
                places[slot] = block.output_place(port.shape[0])
        steps = block.steps if code is frozen.main else 1
        return code.fields(steps, frozen.batch, places, self._work)
