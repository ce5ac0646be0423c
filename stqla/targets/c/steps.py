"""Writes one step of a program as C, stage by stage."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from stqla.codegen.kernel import Reg
from stqla.codegen.nests import REDUCERS
from stqla.codegen.ordered import WALKS
from stqla.codegen.tiles import Point
from stqla.step.program import Program
from stqla.step.value import Axis, Shape, Value, count
from stqla.step.walks import FEW_LANES
from stqla.targets.c.memory import CMemory, CPlace, LocalArray, lanes_left
from stqla.targets.c.model import TrainedModel
from stqla.targets.c.nests import (
    Assignment,
    CTile,
    Products,
    Task,
    TilePlace,
    choose_lane,
    group,
    is_nested,
    spanned,
)
from stqla.targets.c.passes import groups_of, root
from stqla.targets.c.printer import CKernel, CPrinter
from stqla.targets.c.products import PackedMatrices, pack
from stqla.targets.c.stages import last_stage
from stqla.targets.c.text import WIDEST, block, padded, round_up

LARGE = 1024  # A product of this many entries is computed again in each nest, and not kept.
LARGEST_LANEWISE_SYSTEM = 256  # entries in a matrix that each lane may eliminate for itself


class WrittenStage(NamedTuple):
    is_loop: bool  # whether its lines are one step, and not the whole window
    arrays: list[LocalArray]  # that only it uses
    lines: list[str]
    floats: int  # in the other arrays that its lines declare


class StepWriter:
    """`ports` has the place of each input and output, by name, in whatever axes."""

    def __init__(
        self,
        model: TrainedModel,
        memory: CMemory,
        program: Program,
        stages: dict[Value, int],
        ports: tuple[Mapping[str, CPlace], Mapping[str, CPlace]],
    ) -> None:
        self.model, self.memory, self.program, self.stages = model, memory, program, stages
        self.last, (inputs, self.outputs) = last_stage(stages), ports
        named = [value for value in program.inputs if value.label.role == "named"]
        self.places = {value: inputs[value.label.name].viewed(value.axes) for value in named}
        self.inputs = tuple(named)
        self.packed: dict[tuple[str, ...], PackedMatrices] = {}
        self.windows: dict[Value, CPlace] = {}  # where later stages find a state's steps
        # These lie in the order of their own axes.
        self.flat = {root(v.args[-1]) for v in program.values if v.op in ("view", "matmul")}
        self.repeated = _worth_repeating(program, stages)
        self.tasks = [self._tasks(stage) for stage in range(self.last + 1)]
        self.readers: dict[Value, list[tuple[Task, int]]] = defaultdict(list)
        for stage, tasks in enumerate(self.tasks):
            for task in tasks:
                for operand in self._operands(task):
                    self.readers[root(operand)].append((task, stage))

    def write(self) -> Iterator[WrittenStage]:
        for stage, tasks in enumerate(self.tasks):
            self.stage, self.k, known = stage, CKernel(), len(self.memory.arrays)
            pasts = [past for past in self.program.states if self.stages[past] == self.stage]
            for past in filter(self._outlives_stage, pasts):
                tasks.insert(0, Assignment(past, partial(self._window, past)))
            for first, *rest in group(tasks, self._operands):
                if isinstance(first, tuple):
                    self._products(first)
                elif is_nested(first):
                    self._nest([first, *rest])
                elif isinstance(first, Value):
                    (self._draw if first.op == "input" else self._walk)(first)
            for past in pasts:
                if at := self.memory.fields[past].position:
                    self.k.write(f"if (++state->{at} == {past.label.length}) state->{at} = 0;")
            self.places |= self.windows
            own = [array for array in self.memory.arrays[known:] if array.last_stage is None]
            floats = sum(array.size * (WIDEST if array.vector else 1) for array in self.k.arrays)
            if tasks:
                yield WrittenStage(self.stage % 2 == 0, own, CPrinter(self.k).lines(), floats)

    def _tasks(self, stage: int) -> list[Task]:
        tasks: list[Task] = []
        products: dict[Any, list[Value]] = defaultdict(list)
        for value in self.program.values:
            if self.stages.get(value) != stage or value in self.repeated:
                continue
            if value.op == "matmul":
                matrix, operand = value.args
                products[value if groups_of(value) > 1 else (operand, matrix.axes)].append(value)
            elif value.op == "join":
                parts = enumerate(value.args)
                tasks += [Assignment(v, partial(self._part, value, i), value) for i, v in parts]
            elif value.op == "past":
                new = self.program.states[value]
                tasks.append(Assignment(new, partial(self._place, value), replaces=(value,)))
            else:
                tasks.append(value)
        for name, value in self.program.outputs.items() if stage == self.last else ():
            place = partial(lambda place, _: place, self.outputs[name].viewed(value.axes))
            tasks.append(Assignment(value, place, replaces=self.inputs))
        tasks.sort(key=lambda task: isinstance(task, Assignment))
        return [*map(tuple, products.values()), *tasks]

    def _operands(self, task: Task) -> list[Value]:
        if isinstance(task, tuple):
            return [task[0].args[1]]
        args = [task.value] if isinstance(task, Assignment) else task.args
        return [read for arg in args for read in (arg.args if arg in self.repeated else [arg])]

    # Places

    def _outlives_stage(self, value: Value) -> bool:
        return any(stage > self.stage for _, stage in self.readers[value])

    def _array(self, name: str, length: str, floats: int, values: Sequence[Value]) -> LocalArray:
        last = max((stage for value in values for _, stage in self.readers[value]), default=0)
        stages = range(self.stage, last + 1) if last > self.stage else None
        return self.memory.local(name, length, floats, stages)

    def _new(self, value: Value, order: Shape, lane: Axis | None = None) -> CPlace:
        size = count(order)
        is_padded = lane is not None and lane.size == size  # Whole vectors then fill it.
        length, floats = (padded(size), round_up(size)) if is_padded else (str(size), size)
        name = f"{self.model.names[value]} values" if value in self.model.names else "temporary"
        array = self._array(name, length, floats, [value])
        return CPlace.of(array.row, order, is_padded, step=length)

    def _order(self, value: Value, order: Shape) -> Shape:
        if value in self.flat:
            return value.axes
        return tuple(
            sorted(value.axes, key=lambda axis: order.index(axis) if axis in order else -1)
        )

    def _place(self, value: Value, order: Shape = (), lane: Axis | None = None) -> CPlace:
        """A value that has no place yet gets one, in this order if it may."""
        if value.op == "view":
            return self._place(value.args[0]).viewed(value.axes)
        if value.op == "slice":
            return self._place(value.args[0], order).sliced(value.along[0], *value.spans[0])
        if value not in self.places:
            new = {"param": self.memory.constant, "past": self.memory.state}.get(value.op)
            order = self._order(value, order)
            self.places[value] = new(value, order) if new else self._new(value, order, lane)
        return self.places[value]

    def _part(self, join: Value, position: int, _: Shape) -> CPlace:
        return self._place(join).sliced(join.along[0], *join.spans[position])

    def _window(self, past: Value, order: Shape) -> CPlace:
        return self.windows.setdefault(past, self._new(past, self._order(past, order)))

    # Tasks with loops of their own

    def _products(self, values: Products) -> None:
        matrix, operand = values[0].args
        names = tuple(dict.fromkeys(value.args[0].label.name for value in values))
        if names not in self.packed:
            self.packed[names] = pack(self.memory, self.model.matrices, names)
        packed, groups, rows = self.packed[names], groups_of(values[0]), matrix.axes[-2].size
        source = self._place(operand)
        if groups > 1:
            self._grouped_product(values[0], packed, source)
            return
        title = f"{names[0]} {'etc' if names[1:] else 'product'}"
        out = self._array(title, packed.length, packed.floats, values)
        for value in values:
            start = packed.starts[value.args[0].label.name]
            is_padded = packed.panels == 1 or rows % WIDEST == 0
            self.places[value] = CPlace.of(out.row, value.axes, is_padded, start, out.length)
        if self.stage % 2:
            first = source.address.replace("[t]", "[0]").replace("(done + t)", "done")
            ends = f"{out.name}[0], {out.length}", f"{first}, {source.step}"
            call = packed.multiply(*ends, "count")
        else:
            call = packed.multiply(f"{out.row}, 0", f"{source.address}, 0")
        self.k.write(call)

    def _grouped_product(self, value: Value, packed: PackedMatrices, source: CPlace) -> None:
        """For a matrix with blocks, or one that is shared over further axes."""
        *blocks, rows, columns = value.args[0].axes
        groups, length, result = groups_of(value), packed.length, self._place(value).address
        out = result
        if length != str(rows.size):
            out = self.memory.local("the rows", f"{groups} * {length}", groups * packed.floats).name
        many, shared = count(blocks), str(groups // count(blocks))
        if blocks:
            into = f"{out} + block * {length}, {many} * {length}"
            operand = f"{source.address} + block * {columns.size}, {many * columns.size}"
            call = packed.multiply(into, operand, shared, "[block]")
            self.k.write(*block(f"for (int block = 0; block < {many}; block++)", [call]))
        else:
            operand = f"{source.address}, {columns.size}"
            self.k.write(packed.multiply(f"{out}, {length}", operand, shared))
        if out != result:
            size = f"{rows.size} * sizeof(float)"
            copy = f"memcpy({result} + row * {rows.size}, {out} + row * {length}, {size});"
            self.k.write(*block(f"for (int row = 0; row < {groups}; row++)", [copy]))

    def _draw(self, noise: Value) -> None:
        kind, generator = self.model.noise[noise.label.name], self.memory.generator(noise)
        out = self._place(noise).address
        self.k.write(f"draw_{kind}({out}, {count(noise.axes)}, &state->{generator});")

    def _walk(self, value: Value) -> None:
        first = value.args[0]
        free = [axis for axis in value.axes if axis not in value.along and axis.size >= FEW_LANES]
        if value.along[1:] and count(value.along) > LARGEST_LANEWISE_SYSTEM:
            free = [axis for axis in free if axis not in first.axes]
        tile = CTile(self.k, free[-1] if free else None)
        *args, result = (
            TilePlace(tile, self._place(each, tile.order(each.axes)))
            for each in (*value.args, value)
        )
        WALKS[value.op](tile, value, args, result)  # type: ignore[arg-type]

    # Nests

    def _nest(self, tasks: list[Task]) -> None:
        k, inside, axes = self.k, set(tasks), spanned(tasks[0])
        values = [task for task in tasks if isinstance(task, Value)]
        assignments = [task for task in tasks if isinstance(task, Assignment)]
        read = dict.fromkeys(operand for task in tasks for operand in self._operands(task))
        loaded = [value for value in read if value not in inside and value.op != "number"]
        kept = [v for v in values if any(task not in inside for task, _ in self.readers[v])]

        settled = [v for v in loaded if v in self.places or v in self.flat or root(v) is not v]
        fixed = [CPlace.of("", v.axes) for v in kept if v in self.flat]
        fixed += [CPlace.of("", a.value.axes) for a in assignments if a.replaces == self.inputs]
        lane = choose_lane(axes, values, [*map(self._place, settled), *fixed])
        tile = CTile(k, lane)
        order = tile.order(axes)
        places = {value: TilePlace(tile, self._place(value, order)) for value in loaded}
        for value in kept:
            own = lane if lane in value.axes else None
            places[value] = TilePlace(tile, self._place(value, order, own))

        sums = [value for value in values if value.over]
        # Each lane has its own running sum, until the loop over them ends.
        running = {value: k.array(1, vector=True) for value in sums if lane in value.over}
        in_memory = [v for v in sums if [axis for axis in axes if axis in v.over] != [lane]]
        for value in in_memory:
            for at in tile.every(axis for axis in order if axis in value.axes):
                places[value].store(at, REDUCERS[value.op][1])
        for outer in tile.every(axis for axis in order if axis != lane):
            for value, total in running.items():
                total[0] = REDUCERS[value.op][1]
            for at in tile.every([lane] if lane else [], outer):
                regs: dict[Value, Reg] = {}
                operand = partial(self._read, places, regs, at)
                stores = []
                for value in values:
                    args = [*map(operand, value.args)]
                    if value in running:
                        running[value][0] = self._add(value, running[value][0], args, lane, at)
                    elif value.over:
                        stores.append(
                            (places[value], self._add(value, places[value].load(at), args))
                        )
                    else:
                        regs[value] = self._compute(value, args, lane, at)
                        stores += [(places[value], regs[value])] if value in places else []
                for each in assignments:
                    stores.append((TilePlace(tile, each.place(order)), operand(each.value)))
                for place, result in stores:
                    place.store(at, result)
            for value, total in running.items():
                op = REDUCERS[value.op][0]
                result = k.reduce(op, total[0])
                if value in in_memory:
                    result = k.apply(op, places[value].load(outer), result)
                places[value].store(outer, result)

    def _read(
        self, places: dict[Value, TilePlace], regs: dict[Value, Reg], at: Point, value: Value
    ) -> Reg:
        if value.op == "number":
            return self.k.cast(value.number, "real")
        if value in self.repeated and value not in regs:
            args = (self._read(places, regs, at, arg) for arg in value.args)
            regs[value] = self.k.apply(value.op, *args)
        return regs.get(value) or places[value].load(at)

    def _compute(self, value: Value, args: list[Reg], lane: Axis | None, at: Point) -> Reg:
        k = self.k
        if value.op == "spread":
            return args[0]
        if value.op == "index":
            index = at.get(value.axes[0]) or k.integer(0)
            return k.expression("ramp({})", index, vector=True) if lane else k.count_from(index)
        result = k.apply(value.op, *args)
        if value in self.model.names and result not in k.names:
            k.names[result] = self.memory.identifiers.new(self.model.names[value])
        return result

    def _add(
        self, value: Value, total: Reg, args: list[Reg], lane: Axis | None = None, at: Any = None
    ) -> Reg:
        """The total with one more term. Lanes beyond the end of `lane` add nothing."""
        k, (op, neutral) = self.k, REDUCERS[value.op]
        term = args[0] * args[1] if value.op == "dot" else args[0]
        if lane and lane.size % WIDEST:
            text = f"only({lanes_left(lane, at)}, {{}}, {{}})"
            term = k.expression(text, k.splat(term), k.cast(neutral, "real"), vector=True)
        return k.apply(op, total, term)


def _worth_repeating(program: Program, stages: dict[Value, int]) -> set[Value]:
    """Large products of what is in memory anyway, such as a gate times a matrix state."""
    readers = defaultdict(list)
    for value in program.values:
        for source in program.sources(value):
            readers[source].append(value)
    return {
        value
        for value in program.values
        if value.op == "mul" and count(value.axes) >= LARGE
        if all(arg.op in ("past", "param") or count(arg.axes) < LARGE for arg in value.args)
        if readers[value] and value not in program.outputs.values()
        if all(r.op in ("add", "dot", "sum") and stages[r] == stages[value] for r in readers[value])
    }
