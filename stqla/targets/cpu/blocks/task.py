"""A task's walk through the chunks of a window, and what makes its results final.

A task leaves its last state, and its part of any shared gradient, in its row's *stage*, and they
are committed only if all the row's tasks found their results finite. Otherwise the state before
the window is still there, and the twin does that row's window again.
"""

from collections.abc import Iterator
from dataclasses import replace

from stqla.codegen.frame import Field
from stqla.codegen.kernel import Operand, Reg
from stqla.schedule.memory import aligned
from stqla.schedule.plan import Chunks, block_axis
from stqla.schedule.ref import Ref
from stqla.schedule.signature import BYTES, Role
from stqla.step.adjoint import carried_gradient
from stqla.step.chunk import adjoint_of
from stqla.step.program import Program
from stqla.step.value import Axis, Value, m, stand_in
from stqla.targets.cpu.blocks.head import Head
from stqla.targets.cpu.blocks.jobs import BlockWriter, Update
from stqla.targets.cpu.blocks.strided import BlockKernel, Strided, add_up, copy
from stqla.targets.cpu.share import Share


class ChunkWriter:
    """Writes the three phases of a `Chunks` pass: `run`, `judge` and `commit`.

    The first `state_bytes` of a stage hold a flag of failure for the row and one for each task,
    and then the matrices that the tasks carry from chunk to chunk. Then each step has `step_bytes`,
    for the tasks' parts of the gradients of the inputs that they share.
    """

    def __init__(self, chunks: Chunks) -> None:
        self.chunks, self.head = chunks, Head(chunks.chunked)
        head, self.real = self.head, chunks.chunked.program.real
        # The gradient of each fixed matrix, by its position, is carried as the state is.
        gradients = enumerate(chunks.gradients)
        self.totals = {i: ref for i, ref in gradients if ref and chunks.chunked.is_fixed(i)}
        self.state_bytes, self.step_bytes = aligned((1 + head.count) * BYTES[self.real]), 0
        self.staged: dict[Ref, Ref] = {}  # by the places that they go to
        for final in filter(None, [chunks.final, *self.totals.values()]):
            axes = (*head.heads, head.key, head.columns)
            self.staged[final] = Ref(Role.SCRATCH, axes, self.real, self.state_bytes)
            self.state_bytes += aligned(self.staged[final].row_bytes)
        self.parts: dict[int, Ref] = {}  # by the position of their input
        for i, ref in enumerate(chunks.gradients):
            if ref and (sharing := head.sharing(chunks.chunked.inputs[i])):
                axes = (*map(self.counter, sharing), *(axis for axis, _ in ref.layout))
                self.parts[i] = Ref(Role.SCRATCH, axes, self.real, self.step_bytes)
                self.step_bytes += aligned(self.parts[i].row_bytes)

    def counter(self, axis: Axis) -> Axis:
        """The axis that counts the tasks along another."""
        return block_axis(axis, axis.size // self.head.tasks[axis])

    def run(self, share: Share) -> None:
        """Takes each of the share's tasks through the window."""
        assert isinstance(share.k, BlockKernel)
        for task in self._tasks(share):
            task.run(BlockWriter(share.k, self.head))

    def judge(self, share: Share) -> Reg:
        """Flags each row that has failed, and tells whether there is any."""
        k = share.k
        anywhere, here = k.array(1), k.array(1)
        anywhere[0] = 0.0
        with k.loop(0, share.rows) as row:
            here[0] = 0.0
            with k.loop(0, self.head.count) as task:
                here[0] += k.load(share.stage(row), 1 + task, self.real)
            k.store(here[0], share.stage(row), 0, self.real)
            anywhere[0] += here[0]
        return k.ne(anywhere[0], 0.0)

    def failed(self, share: Share, row: Reg) -> Reg:
        return share.k.cast(share.k.ne(share.k.load(share.stage(row), 0, self.real), 0.0), "int")

    def commit(self, share: Share) -> None:
        """Moves what is staged to its places. The twin overwrites a failed row's gradients."""
        k, window = share.k, share.window
        if self.staged:
            for task in self._tasks(share):
                with k.when(k.eq(self.failed(share, task.row), 0)):
                    for final in self.staged:
                        copy(k, task.staged(final), task.block(final, window.start))
        steps = window.stop - window.start
        for place, parts in self.parts.items():
            with k.loop(*share.part(share.rows * steps)) as i:
                row, step, ref = i // steps, window.start + i % steps, self.chunks.gradients[place]
                assert ref
                total = Strided.of(share.row(ref, window, step, row), ref)
                add_up(k, self.parts_at(share, parts, row, step), total)

    def parts_at(self, share: Share, parts: Ref, row: Reg, step: Reg) -> Strided:
        start = share.stage(row) + self.state_bytes + (step - share.window.origin) * self.step_bytes
        return Strided.of(start + parts.slot, parts)

    def _tasks(self, share: Share) -> Iterator["_Task"]:
        with share.k.loop(*share.part(share.rows * self.head.count)) as i:
            yield _Task(self, share, i // self.head.count, i % self.head.count)


class _Task:
    def __init__(self, owner: ChunkWriter, share: Share, row: Reg, number: Reg) -> None:
        self.owner, self.share, self.row, self.number = owner, share, row, number
        self.k, self.chunks, self.head = share.k, owner.chunks, owner.head
        self.now, self.interval = self.head.steps.now, share.plan.hardware.interval
        self.direction = -1 if share.plan.backwards else 1
        self.position: dict[Axis, Operand] = {}  # where it starts, on each axis that tasks divide
        for axis, tasks in reversed(self.head.tasks.items()):
            self.position[owner.counter(axis)] = turn = number % tasks
            self.position[axis], number = turn * (axis.size // tasks), number // tasks

    # Places

    def block(self, ref: Ref | None, step: Reg) -> Strided:
        """The task's share of a row."""
        assert ref
        return self._own(Strided.of(self.share.row(ref, self.share.window, step, self.row), ref))

    def staged(self, final: Ref) -> Strided:
        ref = self.owner.staged[final]
        return self._own(Strided.of(self.share.stage(self.row) + ref.slot, ref))

    def _own(self, whole: Strided) -> Strided:
        block = whole.at(self.position).renamed(self.head.columns, self.head.column)
        return block.without(self.position.keys() - {self.head.column})

    def _chunk(self, ref: Ref | None, step: Reg, lead: int = 0) -> Strided:
        """The task's share of a chunk's rows. Those `lead` steps further on are needed next, or
        by default those of the next chunk."""
        assert ref
        if ref.is_fixed:
            return self.block(ref, step)
        block, stride = self.block(ref, step), self.share.strides(ref)[0]
        lead = (lead or self.now.size) * self.direction
        return block.repeated(self.now, stride, ahead=stride * (lead * BYTES[ref.dtype]))

    def _gradient(self, place: int, step: Reg) -> Strided:
        if not (parts := self.owner.parts.get(place)):
            return self._chunk(self.chunks.gradients[place], step)
        block = self._own(self.owner.parts_at(self.share, parts, self.row, step))
        stride, ahead = self.owner.step_bytes, -self.owner.step_bytes * self.now.size
        return block.repeated(self.now, stride // BYTES[parts.dtype], self.k.integer(ahead))

    def _expect_checkpoint(self, writer: BlockWriter, step: Reg) -> None:
        """Each chunk of an interval asks for its part of the checkpoint that is needed next."""
        start, turns = step - step % self.interval, self.interval // self.now.size
        block = self.block(self.chunks.checkpoint, start + self.interval * self.direction)
        rows = next((axis for axis in block.strides if axis != block.unit), self.now)
        part = Axis(rows.name, -(-rows.size // turns))
        block = block.at({rows: (step - start) // self.now.size * part.size}).renamed(rows, part)
        writer.prefetcher.expect(replace(block, ahead=self.k.integer(0)))

    def _inputs(
        self, program: Program, refs: list, step: Reg, lead: int = 0
    ) -> dict[Value, Strided]:
        pairs = zip(program.inputs, refs, strict=True)
        return {value: self._chunk(ref, step, lead) for value, ref in pairs}

    # Time

    def run(self, writer: BlockWriter) -> None:
        k, past, chunks = self.k, self.head.state, self.chunks
        held = {final: writer.memory.reserve(past) for final in self.owner.staged}
        writer.begin_check()
        for final, block in held.items():
            self._begin(writer, block, chunks.initial if final == chunks.final else None, final)
        (self._backward if self.share.plan.backwards else self._forward)(writer, held)
        for final, block in held.items():  # Once not finite they stay so, so one check will do.
            writer.write({past: block}, checked=[past])
            copy(k, block, self.staged(final))
        k.store(writer.found_trouble(), self.share.stage(self.row), 1 + self.number, k.real)

    def _begin(self, writer: BlockWriter, block: Strided, initial: Ref | None, final: Ref) -> None:
        """Fills a carried matrix. The call's first window starts from the initial state or from
        zeros, and a later one goes on from where the one before left off."""
        k, share, past = self.k, self.share, self.head.state
        opens, start = k.cast(share.opens(share.window), "int"), share.window.start
        given = share[Field("given", initial.slot)] if initial else k.integer(0)
        with k.when(k.eq(opens, 0)):
            copy(k, self.block(final, start), block)
        if initial:
            with k.when(opens, given):
                copy(k, self.block(initial, start), block)
        with k.when(opens, k.eq(given, 0)):
            writer.write({}, update=Update(m.spread(m.number(0, past.dtype), past.axes), block))

    def _forward(self, writer: BlockWriter, held: dict[Ref, Strided]) -> None:
        k, head, chunks, window = writer.k, self.head, self.chunks, self.share.window
        (state,) = held.values()
        with k.loop(window.start, window.stop, self.now.size) as step:
            if chunks.checkpoint:
                with k.when(k.eq(step % self.interval, 0)):
                    copy(k, state, self.block(chunks.checkpoint, step))
                self._expect_checkpoint(writer, step)
            pairs = zip(head.program.outputs.values(), chunks.outputs, strict=True)
            results = [(value, self._chunk(ref, step)) for value, ref in pairs if ref]
            update = Update(head.program.states[head.state], state)
            blocks = self._inputs(head.program, chunks.inputs, step) | {head.state: state}
            writer.write(blocks, results, update, [value for value, _ in results])

    def _backward(self, writer: BlockWriter, held: dict[Ref, Strided]) -> None:
        """For each interval, last to first, it replays the state before each chunk onto a tape."""
        k, head, chunks, window = writer.k, self.head, self.chunks, self.share.window
        seeded = [i for i, ref in enumerate(chunks.seeds) if ref]
        wanted = [i for i, ref in enumerate(chunks.gradients) if ref]
        adjoint = adjoint_of(head.resumed, seeded, wanted, bool(chunks.initial))
        looped = (chunks.outputs[head.chunked.outputs.index(read)] for read in head.chunked.looped)
        refs = [*chunks.inputs, *looped, *filter(None, chunks.seeds)]
        carried, size = carried_gradient(head.state), self.now.size
        taped = Axis("#taped", self.interval // size)
        tape = writer.memory.reserve(head.state, taped)
        states = {carried: held[chunks.final]} if chunks.final else {}
        carry = Update(adjoint.states[carried], states[carried]) if chunks.final else None
        gradients, sums = {int(name): value for name, value in adjoint.outputs.items()}, []
        for place, ref in self.owner.totals.items():  # A fixed matrix's gradient is added up.
            so_far = stand_in("past", f"total {place}", head.state)
            states[so_far] = held[ref]
            sums.append((so_far + gradients.pop(place), held[ref]))

        def state_before(chunk: Operand) -> Strided:
            return tape.at({taped: chunk}).without([taped])

        def blocks(start: Reg, i: Reg, lead: int = 0) -> dict[Value, Strided]:
            inputs = self._inputs(adjoint, refs, start + i * size, lead)
            return inputs | states | {head.state: state_before(i)}

        intervals = (window.stop - window.start + (self.interval - 1)) // self.interval
        with k.loop(0, intervals) as done:
            start = window.start + (intervals - 1 - done) * self.interval
            count = k.min(window.stop - start, self.interval) // size
            if adjoint.replayed:
                copy(k, self.block(chunks.checkpoint, start), state_before(0))
                with k.loop(0, count - 1) as i:
                    update = Update(adjoint.states[head.state], state_before(i + 1))
                    writer.write(blocks(start, i, self.interval), update=update)
            with k.loop(0, count) as later:
                i = count - 1 - later
                if adjoint.replayed:
                    self._expect_checkpoint(writer, start + i * size)
                results = [(g, self._gradient(at, start + i * size)) for at, g in gradients.items()]
                writer.write(blocks(start, i), results + sums, carry, gradients.values())
