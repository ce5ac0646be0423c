"""Puts the header and the source file together."""

import re
from collections.abc import Iterator
from math import prod

import numpy as np
from numpy.lib.stride_tricks import as_strided

from stqla.step.value import Shape, Value, count
from stqla.targets.c.helpers import definitions
from stqla.targets.c.memory import SPARE, CMemory
from stqla.targets.c.places import CPlace
from stqla.targets.c.run import CPort, RunWriter
from stqla.targets.c.text import (
    CNames,
    block,
    comment,
    described,
    indented,
    literal,
    remark,
    table,
    wrapped,
)
from stqla.targets.snapshot import Snapshot

# A header of one of these names would hide the C library's own from the files beside it.
LIBRARY_HEADERS = """
    assert complex ctype endian errno features fenv float inttypes iso646 limits locale math setjmp
    signal stdalign stdarg stdatomic stdbool stddef stdint stdio stdlib stdnoreturn string strings
    tgmath threads time uchar wchar wctype
""".split()  # noqa: SIM905
FRAME_BYTES = 8192  # of stack, for what an optimising compiler keeps there besides the arrays

SIGNATURE = "Written by stqla from"
USAGE = """\
{title}, with {format} weights.

    {prefix}_state state;
    {prefix}_reset(&state);
    {prefix}_run(&state, {arguments}, steps);

Each call carries on from the last. Build {name}.c as C99 or C++, and link the maths library."""
HEADER = """\
{usage}
#ifndef STQLA_{prefix}_H
#define STQLA_{prefix}_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

/* The floats in one step of each input and output. */
{sizes}
/* A call of an optimised build takes no more stack than this. */
#define {upper}_STACK_BYTES {stack}

/* One stream. It holds no pointers, so it may be copied. */
typedef struct {{
{members}
}} {prefix}_state;

{functions}

#ifdef __cplusplus
}}
#endif

#endif
"""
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

    def __init__(self, shot: Snapshot, name: str) -> None:
        self.shot, self.name, self.prefix = shot, name, name.replace("-", "_")
        layers = len(shot.layers)
        self.title = f"the cell {shot.cell.name}" + (f" in {layers} layers" if layers > 1 else "")
        public = (f"{self.prefix}_{word}" for word in ("state", "reset", "seed", "run"))
        self.memory = CMemory(CNames(public), dict(shot.weights))
        self.ports = [*self._ports()]
        self.run = RunWriter(shot, self.memory, self.ports)
        self.header, self.source = self._header(), self._source()

    def _ports(self) -> Iterator[CPort]:
        def argument(name: str, direction: str) -> str:
            # Only a single small letter is sure to be no keyword and no macro, and `t` is the step.
            is_safe = re.fullmatch("[a-su-z]", name)
            return self.memory.identifiers.new(name if is_safe else f"{direction} {name} data")

        for name, shape in self.shot.inputs.items():
            is_static = name in self.shot.cell.statics
            yield CPort(name, argument(name, "in"), shape, "static" if is_static else "input")
        for name, shape in self.shot.outputs.items():
            yield CPort(name, argument(name, "out"), shape, "output")

    def _signature(self, function: str) -> str:
        ports = [f"{'const ' * (p.role != 'output')}float *{p.argument}" for p in self.ports]
        more = {"reset": [], "seed": ["uint64_t seed"], "run": [*ports, "size_t steps"]}[function]
        return f"void {self.prefix}_{function}({', '.join([f'{self.prefix}_state *state', *more])})"

    # The header

    def _header(self) -> str:
        arguments = ", ".join(port.argument for port in self.ports)
        usage = USAGE.format(arguments=arguments, format=self.shot.format, **vars(self))
        upper, macros = self.prefix.upper(), CNames()
        sizes = (
            f"#define {upper}_{macros.new(f'{port.name} size'.upper())} {port.width}"
            for port in self.ports
        )
        return HEADER.format(
            usage="\n".join(comment(f"{SIGNATURE} {usage}")),
            prefix=self.prefix,
            upper=upper,
            sizes="\n".join(sizes),
            stack=4 * self.run.allotment.stack + FRAME_BYTES,
            members="\n".join(indented([*self._members()] or ["char unused;"])),
            functions="\n".join(self._declarations()),
        )

    def _members(self) -> Iterator[str]:
        yield from (f"uint64_t {name};" for name in self.memory.generators)
        for past in self.shot.program.states:
            label, member = past.label, self.memory.states[past]
            size = label.length * count(member.order) + (SPARE if member.shift else 0)
            note = remark(described(f"{label.name}[t-{label.lag}]", member.order))
            yield f"float {member.name}[{size}]; {note}"
            if member.position:
                yield f"int32_t {member.position}; /* the oldest of its {label.length} steps */"
            if member.shift:
                yield f"int32_t {member.shift}; /* the spare floats before its first entry */"
        for name in self.memory.turns:
            yield f"int32_t {name}; /* affects only the speed */"
        if self.shot.start:
            yield "int32_t started; /* whether the static inputs have set the first state */"
        if work := self.run.allotment.work:
            yield f"float work[{work + SPARE}]; /* holds nothing between calls */"

    def _declarations(self) -> Iterator[str]:
        yield "/* Puts the state at the start of a sequence. Call it before the first run. */"
        yield f"{self._signature('reset')};\n"
        if self.memory.generators:
            yield "/* Chooses the noise. A reset goes back to the seed 0. */"
            yield f"{self._signature('seed')};\n"
        ports = [f"  {p.argument} {ROLES[p.role].format([*p.shape] or [1])}" for p in self.ports]
        overlap = "An output may be the same buffer as an input that is not static."
        yield from comment("\n".join(["Runs any number of steps.", *ports, overlap]))
        yield from wrapped(f"{self._signature('run')};")

    # The source

    def _source(self) -> str:
        body, functions = "\n".join(self.run.lines), [*self._functions()]
        lines = comment(f"{SIGNATURE} {self.title}.\n\n{str(self.shot.cell).strip()}")
        lines += [f'#include "{self.name}.h"', "", "#include <math.h>", "#include <string.h>"]
        longest = max((a.size for v in self.shot.program.values for a in v.axes), default=1)
        lines += ["", f"#define LONGEST_AXIS {longest}"]
        if re.search(r"\bWINDOW\b", body):
            lines += ["", *comment("Products that wait for no state take this many steps at once.")]
            lines += [f"#define WINDOW (LANES > 1 ? {self.run.allotment.window} : 1)"]
        if not all(np.isfinite(array).all() for array in self.memory.weights.values()):
            lines += ["", NOT_FINITE]
        for paragraph in definitions(body, self.shot.format):
            lines += ["", paragraph]
        lines += [*self.memory.constants, "", *(p for line in functions for p in wrapped(line))]
        return "\n".join(lines) + "\n"

    def _functions(self) -> Iterator[str]:
        yield from block(self._signature("reset"), self._reset())
        if self.memory.generators:
            # Each generator starts a long way further on in the same sequence.
            seeds = [
                f"state->{name} = seed * UINT64_C(0xd1342543de82ef95) + (UINT64_C({i}) << 48);"
                for i, name in enumerate(self.memory.generators)
            ]
            yield from ("", *block(self._signature("seed"), seeds))
        used = set(re.findall(r"\w+", "\n".join(self.run.lines)))
        arguments = "state", *(port.argument for port in self.ports)
        unused = [f"(void){name};" for name in arguments if name not in used]
        yield from ("", *block(self._signature("run"), [*unused, *self.run.lines]))

    def _reset(self) -> Iterator[str]:
        """It adds to the constants any start whose entries differ."""
        yield "memset(state, 0, sizeof *state);"
        for past, (name, order, *_) in self.memory.states.items():
            start = self._start(past, order)
            patterns = np.unique(start.view(np.uint32))  # As bits, -0.0 is not 0, and NaN is NaN.
            if not patterns.any():
                continue
            value = literal(start[0])
            if patterns.size > 1:
                constant = self.memory.identifiers.new(f"{name} start")
                self.memory.constants += ["", *table(f"float {constant}[{start.size}]", start)]
                value = f"{constant}[i % {start.size}]" if past.is_line else f"{constant}[i]"
            size = past.label.length * start.size
            yield f"for (int i = 0; i < {size}; i++) state->{name}[i] = {value};"
        if self.memory.generators:
            yield f"{self.prefix}_seed(state, 0);"

    def _start(self, past: Value, order: Shape) -> np.ndarray:
        """The entries that each step of a state has after a reset, in this order of axes."""
        step = self.shot.state[past.label.name].flat[: prod(past.part.shape)]
        place = CPlace("", step.size, {}).start_of(past)
        strides = [place.strides.get(axis, 0) * step.itemsize for axis in order]
        return as_strided(step[place.offset :], [axis.size for axis in order], strides).ravel()
