"""Runs a layer that has static inputs as two programs: its prelude, and then its main program.

The caller sees one call, so no recorded graph depends on where the compiler made the cut.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from stqla.schedule.signature import Role, Signature
from stqla.targets.binder import Arguments, Call, Guarded, Layout


class Stages:
    """Picks each program's part of a list that has an item for each of the call's tensors."""

    def __init__(self, signature: Signature) -> None:
        def slots(*roles: Role) -> list[int]:
            return [slot for slot, port in enumerate(signature.reads) if port.role in roles]

        self.early = slots(Role.STATIC, Role.LENGTHS, Role.WEIGHT)
        self.sequences = slots(Role.SEQUENCE)
        self.rest = slots(Role.LENGTHS, Role.WEIGHT, Role.STATE)

    def for_prelude(self, given: Arguments) -> list[Any]:
        return [given[slot] for slot in self.early]

    def for_main(self, given: Arguments, held: Arguments) -> list[Any]:
        return [*(given[s] for s in self.sequences), *held, *(given[s] for s in self.rest)]


def one_step(layout: Layout) -> Layout:
    """The prelude's layout, in a call that has this one."""
    return Layout(time=None, batch=None if layout.batch is None else 0)


def repeated(rows: Sequence[Tensor], x: Tensor, layout: Layout) -> Sequence[Tensor]:
    """Views of tensors that have no time axis, as sequences that are laid out like `x`."""
    if layout.time is None:
        return rows
    shape = *x.shape[:-1], -1
    return [(each.unsqueeze(1) if layout.time else each).expand(shape) for each in rows]


class StagedCall(Guarded):
    """Runs both programs as one `Call`. It has no prelude if only `init` reads static inputs."""

    def __init__(self, tensors: Arguments, stages: Stages, prelude: Call | None, main: Call):
        super().__init__(tensors)
        self.stages, self.prelude, self.main, self.saves = stages, prelude, main, main.saves

    def __call__(self, tensors: Arguments) -> list[Tensor]:
        held = self.prelude(self.stages.for_prelude(tensors)) if self.prelude else []
        return self.main(
            self.stages.for_main(tensors, repeated(held, tensors[0], self.main.layout))
        )
