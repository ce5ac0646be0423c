"""A routine: one layer's programs and kernels, each made when a call first needs it."""

import json
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from stqla import compiler
from stqla.cache import source_digest
from stqla.catalog import read
from stqla.compiler import Task
from stqla.graphs import postorder
from stqla.ir.cell import Binding, Cell
from stqla.runtime import reference
from stqla.runtime.precision import checked_precision, uniform_precision
from stqla.runtime.stages import StagedCall, Stages, one_step, repeated
from stqla.schedule.signature import Port, Role, Signature, signature_of
from stqla.step.lower import CHAIN, Lowering, Options, Precision
from stqla.step.program import Program
from stqla.step.value import Value, count
from stqla.targets.binder import DTYPES, FLOATS, STANDARD, Arguments, Call, Guarded, Layout, check
from stqla.targets.cpu import target as cpu
from stqla.targets.cpu.launcher import CpuCode
from stqla.targets.cuda import target as cuda
from stqla.targets.cuda.launcher import CudaCode

# For each kind of device that has kernels: the target that writes them, and what loads them.
DEVICES: dict[str, tuple[compiler.Target, Any]] = {"cpu": (cpu, CpuCode)}
if torch.version.hip is None:
    DEVICES["cuda"] = cuda, CudaCode

MASKS = ("dropout", "locked_dropout")

# Calls are remembered for this many modes and shapes, and this many for each.
RECENT_SHAPES, RECENT_CALLS = 512, 4

# Equal layers share a routine, and equal programs their code, for as long as one of them lives.
_routines: WeakValueDictionary[str, "Routine"] = WeakValueDictionary()
_loaded: WeakValueDictionary[tuple, Any] = WeakValueDictionary()


class Mode(NamedTuple):
    """All that a call asks for, apart from its tensors."""

    training: bool = False
    reverse: bool = False
    layer: str = ""  # its name, for messages
    lengths: bool = False
    reset: bool = False
    trace: bool = False
    autocast: torch.dtype | None = None
    kernels: bool = True  # False for the reference
    layout: Layout = STANDARD


class StagedVariant(NamedTuple):
    """The programs of a variant that has static inputs."""

    stages: Stages
    prelude: "Variant"
    main: "Variant"
    whole: "Variant"  # both in one, where static inputs are like any other


class Variant(NamedTuple):
    """The routine for one choice of options and dtypes."""

    lowering: Lowering
    program: Program
    signature: Signature
    # With static inputs, `program` is the main program, and `signature` that of the whole call.
    staged: StagedVariant | None = None


class Bound(NamedTuple):
    call: Call | StagedCall
    variant: Variant
    mode: Mode


class Routine:
    """Runs one layer. A call's tensors are those of `Variant.signature`: the inputs, any masks,
    noise, ages, resets and lengths, the parameters as declared, and the state's entries."""

    def __init__(self, cell: Cell, binding: Binding, chain: int = CHAIN) -> None:
        self.cell, self.binding, self.chain = cell, binding, chain
        self.description = describe(cell, binding, chain)
        # Graphs carry this, so that PyTorch's caches do not outlast an upgrade of stqla, which may
        # change the size of the saved bytes.
        self.build = source_digest()
        self._variants: dict[tuple, Variant] = {}
        self._code: dict[tuple, Any] = {}
        self._calls: dict[tuple, list[Bound]] = {}
        self._checked: dict[Mode, tuple[Guarded, Variant]] = {}
        self.adjoints: dict[tuple, Any] = {}  # each `AdjointWiring` that `gradients.py` has made
        self._starts: dict[tuple, tuple[dict[str, Value], list[Value]]] = {}

        self.has_dropout = any(node.op in MASKS for node in cell.unrolled(binding).reads)
        lowering, program, signature, _ = self.variant(Mode(), Precision())
        trained = self.variant(Mode(training=True), Precision()).lowering
        # What to draw, indexed by `training`, each with its number of entries for a step and row.
        self.draws = [
            [(draw, count(value.axes)) for value, draw in each.draws.items()]
            for each in (lowering, trained)
        ]
        self.locked = {d.key: reference.shape_of(v) for v, d in trained.draws.items() if d.key}
        # The caller of `run_layer` gives no draws, but gives the locked masks as part of the state.
        given = len(cell.inputs)
        reads = signature.reads[:given] + signature.reads[given + len(lowering.draws) :]
        reads += tuple(Port(Role.STATE, key, shape, "f32") for key, shape in self.locked.items())
        self.signature = signature._replace(reads=reads)
        self.entries = {port.name: port.shape for port in reads if port.role is Role.STATE}
        self.lines = {past.label.name for past in program.states if past.is_line}
        # The names that do not start at 0, and whether their starts read static inputs.
        starts = lowering.starts.items()
        self.started = {name: v.varies for name, v in starts if v.op != "number" or v.number != 0}
        slots = enumerate(self.entries, -len(self.entries))  # from the end of a call's tensors
        self.started_slots = [slot for slot, name in slots if name in self.started]
        self.has_extras = bool(self.started or self.draws[True] or self.lines)

    def __deepcopy__(self, memo: dict) -> "Routine":
        return self

    def variant(self, mode: Mode, precision: Precision) -> Variant:
        key = (mode.lengths, mode.reset, mode.training and self.has_dropout, mode.trace), precision
        if key not in self._variants:
            lowering, program = self.lower(Options(*key[0], self.chain), precision)
            variant = Variant(lowering, program, signature_of(program))
            self._variants[key] = _staged(variant) if self.cell.statics else variant
        return self._variants[key]

    def lower(self, options: Options, precision: Precision) -> tuple[Lowering, Program]:
        lowering = Lowering(self.cell, self.binding, options, precision)
        return lowering, compiler.step_program(lowering)

    def starts(self, real: torch.dtype, with_statics: bool) -> tuple[dict[str, Value], list[Value]]:
        """The starts that are not 0, and the parameters and static inputs that they read."""
        key = real, with_statics
        if key not in self._starts:
            lowering = self.variant(Mode(), uniform_precision(self.cell, real)).lowering
            names = (name for name, static in self.started.items() if with_statics or not static)
            stated = {name: lowering.starts[name] for name in names}
            read = postorder(stated.values(), lambda value: value.args)
            self._starts[key] = stated, [value for value in read if value.op in ("input", "param")]
        return self._starts[key]

    def check(self, tensors: Arguments, mode: Mode) -> Variant:
        """Raises unless the tensors will do. Returns the variant that takes them."""
        signature = self.variant(mode, Precision()).signature
        rules = mode.layout, mode.autocast, mode.layer
        return self.variant(mode, checked_precision(self.cell, signature, tensors, *rules))

    def check_again(self, tensors: Arguments, mode: Mode) -> Variant:
        """As `check`, for real tensors. It is quick if they are like the last ones in this mode."""
        last = self._checked.get(mode)
        if not (last and last[0].fits(tensors)):
            variant = self.check(tensors, mode)
            last = self._checked[mode] = Guarded(tensors), variant
        return last[1]

    def code(self, variant: Variant, task: Task, device: torch.device) -> Any:
        key = variant.program, task, device
        if key not in self._code:
            target, load = DEVICES[device.type]
            shared = variant.program.identity, task, device, target.identity()
            if (code := _loaded.get(shared)) is None:
                executable = compiler.build(variant.program, target, task)
                code = _loaded[shared] = load(*executable, device)
            self._code[key] = code
        return self._code[key]

    def run(
        self, task: Task, tensors: Arguments, mode: Mode, variant: Variant | None = None
    ) -> list[Tensor]:
        """Runs kernels on tensors that may have come from anywhere. A forward run finds its own
        variant if it is given none."""
        key = mode, task, variant and variant.program
        if not (bound := self.recent(key, tensors)):
            if variant:  # Since forward ran, `module.half()` may have changed the weights.
                signature = self.code(variant, task, tensors[0].device).signature
                check(signature, tensors, mode.layout, _convertible)
            bound = self.bind(key, variant or self.check(tensors, mode), task, tensors, mode)
        return bound.call(tensors)

    def recent(self, key: tuple, tensors: Arguments) -> Bound | None:
        """A call that was bound under this key, and fits the tensors. They need no check then."""
        x = tensors[0]
        for bound in self._calls.get((key, x.shape), ()) if type(x) is Tensor else ():
            if bound.call.fits(tensors):
                return bound
        return None

    def bind(
        self, key: tuple, variant: Variant, task: Task, tensors: Arguments, mode: Mode
    ) -> Bound:
        """Makes a call for checked tensors, and remembers it for `recent`."""
        bound = Bound(self._call(variant, task, tensors, mode), variant, mode)
        if len(self._calls) >= RECENT_SHAPES:
            self._calls.clear()
        key = key, tensors[0].shape
        self._calls[key] = [bound, *self._calls.get(key, ())][:RECENT_CALLS]
        return bound

    def _call(self, variant: Variant, task: Task, tensors: Arguments, mode: Mode) -> Any:
        x, layout = tensors[0], mode.layout
        if not variant.staged:
            return self.code(variant, task, x.device).bind(tensors, layout, mode.reverse)
        stages, prelude, main, whole = variant.staged
        # A single step gains nothing from a prelude. In training it has one all the same, because
        # backward reads what the main program saves.
        if layout.time is None and not task.save:
            return self._call(whole, task, tensors, mode)
        first = None
        if prelude.program.outputs:
            first = self._call(prelude, Task(), stages.for_prelude(tensors), one_step_of(mode))
        held = repeated(first.allocate() if first else [], x, layout)
        second = self._call(main, task, stages.for_main(tensors, held), mode)
        return StagedCall(tensors, stages, first, second)

    def reference(self, tensors: Arguments, mode: Mode) -> list[Tensor]:
        """The results of a call, from plain PyTorch operations."""
        (_, program, signature, staged), layout = self.check(tensors, mode), mode.layout
        entered = layout.enter_all(signature.reads, tensors)
        if staged:
            stages, prelude, *_ = staged
            given = one_step(STANDARD).enter_all(
                prelude.signature.reads, stages.for_prelude(entered)
            )
            held = [each[0] for each in reference.run(prelude.program, given, False)]
            entered = stages.for_main(entered, repeated(held, entered[0], STANDARD))
        return layout.leave_all(signature.writes, reference.run(program, entered, mode.reverse))


def one_step_of(mode: Mode) -> Mode:
    """The mode of a call's prelude."""
    return mode._replace(layout=one_step(mode.layout), reverse=False)


def _staged(whole: Variant) -> Variant:
    """The variant in which a static input has no time axis."""
    lowering, cell = whole.lowering, whole.lowering.cell
    programs = compiler.staged_programs(lowering)
    prelude, main = (Variant(lowering, each, signature_of(each)) for each in programs)
    reads = list(whole.signature.reads)
    for slot, name in enumerate(cell.inputs):
        if name in cell.statics:
            reads[slot] = reads[slot]._replace(role=Role.STATIC)
    signature = whole.signature._replace(reads=tuple(reads))
    return Variant(
        lowering, main.program, signature, StagedVariant(Stages(signature), prelude, main, whole)
    )


def _convertible(port: Port) -> Sequence[torch.dtype]:
    """The dtypes that a `Call` can take for a port."""
    exact = port.role is Role.WEIGHT or not DTYPES[port.dtype].is_floating_point
    return (DTYPES[port.dtype],) if exact else FLOATS


def describe(cell: Cell, binding: Binding, chain: int = CHAIN) -> str:
    """JSON that holds all of a layer but its weights, so that any process can build it again."""
    consts = {name: str(n) if isinstance(n, Fraction) else n for name, n in binding.consts.items()}
    fields = {"name": cell.name, "text": cell.text, "sizes": binding.sizes, "consts": consts}
    return json.dumps(fields | {"chain": chain})


def binding_of(fields: dict[str, Any]) -> Binding:
    """The sizes and constants that `describe` wrote."""
    consts = {
        name: Fraction(n) if isinstance(n, str) else n for name, n in fields["consts"].items()
    }
    return Binding(fields["sizes"], consts)


def routine_for(cell: Cell, binding: Binding) -> Routine:
    description = describe(cell, binding)
    return _routines.get(description) or _routines.setdefault(description, Routine(cell, binding))


def described(description: str) -> Routine:
    return _routines.get(description) or _unowned(description)


@lru_cache(maxsize=1024)  # Nothing tells when a graph that was loaded from a file is dropped.
def _unowned(description: str) -> Routine:
    fields = json.loads(description)
    return Routine(read(fields["text"], fields["name"]), binding_of(fields), fields["chain"])


def routine_named(key: str) -> None:
    """Modules pickled in format 1 call this as they load. What it gave is no longer used."""
