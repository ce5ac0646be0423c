"""Puts the header and the source file together."""

import re
from collections.abc import Iterator
from math import prod

import numpy as np

from stqla.step.value import count
from stqla.targets.c.helpers import definitions
from stqla.targets.c.memory import CMemory, CPlace, described
from stqla.targets.c.model import TrainedModel
from stqla.targets.c.run import CPort, RunWriter, within_step
from stqla.targets.c.text import CNames, block, comment, literal, remark, table, wrapped

# A header of one of these names would hide the C library's own from the files beside it.
LIBRARY_HEADERS = """
    assert complex ctype endian errno features fenv float inttypes iso646 limits locale math setjmp
    signal stdalign stdarg stdatomic stdbool stddef stdint stdio stdlib stdnoreturn string strings
    tgmath threads time uchar wchar wctype
""".split()  # noqa: SIM905
FRAME_BYTES = 8192  # of stack, for what an optimising compiler keeps there besides the arrays

SIGNATURE = "Written by stqla from"
USAGE = """\
{model.title}, with {model.format} weights.

    {prefix}_state state;
    {prefix}_reset(&state);
    {prefix}_run(&state, {arguments}, steps);

Each call carries on from the last. Build {name}.c as C99 or C++, and link the maths library."""
NOT_FINITE = """\
#if defined(__clang__) && __FINITE_MATH_ONLY__
#error "Some weights are not finite, and Clang would assume otherwise. Add -fno-finite-math-only."
#endif"""
ROLES = {
    "input": "is read, and has the shape {} for each step",
    "static": "is read, and has the shape {} for all the steps together",
    "output": "is written, and has the shape {} for each step",
}


def check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*([_-][A-Za-z0-9]+)*", name):
        raise ValueError(
            f"cannot name C functions after {name!r}: expected a letter, and then letters and "
            "digits of ASCII, with single underscores or hyphens between them"
        )
    if name.lower() in LIBRARY_HEADERS:
        raise ValueError(f"cannot write {name}.h, which would hide the C library's own")


class CFiles:
    """The `header` and the `source` of a model. Their `name` has passed `check_name`."""

    def __init__(self, model: TrainedModel, name: str) -> None:
        self.model, self.name, self.prefix = model, name, name.replace("-", "_")
        public = (f"{self.prefix}_{word}" for word in ("state", "reset", "seed", "run"))
        self.memory = CMemory(CNames(public), dict(model.weights))
        self.ports = [*self._ports()]
        self.run = RunWriter(model, self.memory, self.ports)
        self.header, self.source = ("\n".join(f()) + "\n" for f in (self._header, self._source))

    def _ports(self) -> Iterator[CPort]:
        """Only a single small letter is sure to be no keyword and no macro."""
        model = self.model
        for ports, word in ((model.inputs, "in"), (model.outputs, "out")):
            for name, shape in ports.items():
                is_safe = re.fullmatch("[a-su-z]", name)
                argument = self.memory.identifiers.new(name if is_safe else f"{word} {name} data")
                role = "static" if name in model.statics else f"{word}put"
                yield CPort(name, argument, shape, role)

    def _signature(self, function: str) -> str:
        ports = [f"{'const ' * (p.role != 'output')}float *{p.argument}" for p in self.ports]
        more = {"reset": [], "seed": ["uint64_t seed"], "run": [*ports, "size_t steps"]}[function]
        return f"void {self.prefix}_{function}({', '.join([f'{self.prefix}_state *state', *more])})"

    def _header(self) -> list[str]:
        arguments = ", ".join(port.argument for port in self.ports)
        usage = f"{SIGNATURE} {USAGE.format(arguments=arguments, **vars(self))}"
        guard, upper, macros = f"STQLA_{self.prefix}_H", self.prefix.upper(), CNames()
        sizes = [macros.new(f"{port.name} size".upper()) for port in self.ports]
        ports = [f"  {p.argument} {ROLES[p.role].format([*p.shape] or [1])}" for p in self.ports]
        lines = [
            *comment(usage),
            *(f"#ifndef {guard}", f"#define {guard}", ""),
            *("#include <stddef.h>", "#include <stdint.h>", ""),
            *("#ifdef __cplusplus", 'extern "C" {', "#endif", ""),
            *comment("The floats in one step of each input and output."),
            *(f"#define {upper}_{n} {p.width}" for n, p in zip(sizes, self.ports, strict=True)),
            *comment("A call of an optimised build takes no more stack than this."),
            f"#define {upper}_STACK_BYTES {4 * self.run.stack + FRAME_BYTES}",
            "",
            *comment("One stream. It holds no pointers, so it may be copied."),
            *block("typedef struct", [*self._members()] or ["char unused;"])[:-1],
            f"}} {self.prefix}_state;",
            "",
            *comment("Puts the state at the start of a sequence. Call it before the first run."),
            *(f"{self._signature('reset')};", ""),
        ]
        if self.memory.generators:
            lines += comment("Chooses the noise. A reset goes back to the seed 0.")
            lines += [f"{self._signature('seed')};", ""]
        overlap = "An output may be the same buffer as an input that is not static."
        lines += comment("\n".join(["Runs any number of steps.", *ports, overlap]))
        lines += wrapped(f"{self._signature('run')};")
        return [*lines, "", "#ifdef __cplusplus", "}", "#endif", "", "#endif"]

    def _members(self) -> Iterator[str]:
        yield from (f"uint64_t {name};" for name in self.memory.generators)
        for past in self.model.program.states:
            name, order, _, position = self.memory.fields[past]
            note = remark(described(f"{past.label.name}[t-{past.label.lag}]", order))
            yield f"float {name}[{past.label.length * count(order)}]; {note}"
            if position:
                yield f"int32_t {position}; /* the oldest of its {past.label.length} steps */"
        for name in self.memory.turns:
            yield f"int32_t {name}; /* affects only the speed */"
        if self.model.start:
            yield "int32_t started; /* whether the static inputs have set the first state */"
        if self.run.work:
            yield f"float work[{self.run.work}]; /* holds nothing between calls */"

    def _source(self) -> list[str]:
        functions = block(self._signature("reset"), self._reset())
        if self.memory.generators:
            # Each generator starts a long way further on in the same sequence.
            seeds = [
                f"state->{name} = seed * UINT64_C(0xd1342543de82ef95) + (UINT64_C({i}) << 48);"
                for i, name in enumerate(self.memory.generators)
            ]
            functions += ["", *block(self._signature("seed"), seeds)]
        body = "\n".join(self.run.lines)
        unused = [
            f"(void){name};"
            for name in ("state", *(port.argument for port in self.ports))
            if not re.search(rf"\b{name}\b", body)
        ]
        functions += ["", *block(self._signature("run"), [*unused, *self.run.lines])]
        lines = comment(f"{SIGNATURE} {self.model.title}.\n\n{self.model.text}")
        lines += [f'#include "{self.name}.h"', "", "#include <math.h>", "#include <string.h>"]
        longest = max((a.size for v in self.model.program.values for a in v.axes), default=1)
        lines += ["", f"#define LONGEST_AXIS {longest}"]
        if "WINDOW" in body:
            lines += ["", *comment("Products that wait for no state take this many steps at once.")]
            lines += [f"#define WINDOW (LANES > 1 ? {self.run.window} : 1)"]
        if not all(np.isfinite(array).all() for array in self.memory.weights.values()):
            lines += ["", NOT_FINITE]
        for paragraph in definitions(body, self.model.format):
            lines += ["", paragraph]
        code = [part for line in functions for part in wrapped(line)]
        return [*lines, *self.memory.constants, "", *code]

    def _reset(self) -> Iterator[str]:
        yield "memset(state, 0, sizeof *state);"
        for past, (name, order, *_) in self.memory.fields.items():
            step = self.model.state[past.label.name].flat[: prod(past.part.shape)]
            place = within_step(past, CPlace("", step.size, {}))
            sizes = [axis.size for axis in order]
            strides = [place.strides.get(axis, 0) * step.itemsize for axis in order]
            start = np.lib.stride_tricks.as_strided(step[place.offset :], sizes, strides).ravel()
            patterns = np.unique(start.view(np.uint32))
            if not patterns.any():
                continue
            value = literal(start[0])
            if patterns.size > 1:
                constant = self.memory.identifiers.new(f"{name} start")
                self.memory.constants += ["", *table(f"float {constant}[{start.size}]", start)]
                value = f"{constant}[i{f' % {start.size}' * past.is_line}]"
            size = past.label.length * start.size
            yield f"for (int i = 0; i < {size}; i++) state->{name}[i] = {value};"
        if self.memory.generators:
            yield f"{self.prefix}_seed(state, 0);"
