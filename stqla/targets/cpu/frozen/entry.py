"""Makes a Python built-in of a call to compiled code, since ctypes alone would take microseconds.

The built-in takes an array, or a tuple of several. If they are laid out as its examples were, it
allocates the outputs, runs the code without the GIL, and returns them. If not, or if the stream is
not ready for a step, it returns None. One native function serves all such *entries*: it follows a
table, and uses only Python's stable ABI.
"""

import ctypes
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from stqla.cache import cached
from stqla.codegen.kernel import Kernel, Operand, Reg
from stqla.targets.cpu.assembly import Assembly, bare
from stqla.targets.cpu.jit import MachineCode, compile_module, host_key
from stqla.targets.cpu.printer import print_modules
from stqla.targets.cpu.processor import host

Entry = Callable[[Any], Any]

# The functions that it calls, and what each returns. Pointers pass as integers.
PYTHON = {
    **dict.fromkeys(["PyObject_GetBuffer", "PyObject_IsInstance", "PyTuple_SetItem"], "i32"),
    **dict.fromkeys(["PyTuple_New", "PyTuple_Size", "PyTuple_GetItem", "PyLong_AsVoidPtr"], "i64"),
    **dict.fromkeys(["PyObject_CallObject", "PyObject_CallNoArgs", "PyEval_SaveThread"], "i64"),
    **dict.fromkeys(["PyEval_RestoreThread", "PyBuffer_Release", "PyErr_Clear"], "void"),
    **dict.fromkeys(["Py_IncRef", "Py_DecRef"], "void"),
}
METH_O, PYBUF_RECORDS_RO = 0x08, 0x1C
# The words of a Py_buffer. The upper half of the fifth is the number of dimensions.
VIEW_WORDS, VIEW_ADDRESS, VIEW_RANK, VIEW_FORMAT, VIEW_SHAPE, VIEW_STRIDES = 10, 0, 4, 5, 6, 7
FLOAT32 = np.dtype(np.float32)
# A kernel returns nothing, so this passes on its result.
ENTER = """
define i64 @enter(i64 %self, i64 %given) {
  %result = alloca i64
  %address = ptrtoint ptr %result to i64
  call void @attempt(i64 %self, i64 %given, i64 %address)
  %object = load i64, ptr %result
  ret i64 %object
}
"""


class StreamStatus(ctypes.Structure):
    """What an entry and Python both know of a stream. Each uses it only under the stream's lock."""

    _fields_ = (
        ("clock", ctypes.c_int64),  # the steps that it has taken
        ("is_waiting", ctypes.c_int64),  # whether Python must fill in some state before a step
    )


class _TableHead(NamedTuple):
    """The start of a table. It is made of integers, and gives objects by their addresses."""

    none: Any
    tuple: Any
    ndarray: Any
    empty: Any
    acquire: Any
    release: Any
    status: Any
    clock_field: Any  # the address of the field that is told of the clock
    steps: Any
    # The lengths and addresses of three lists. Their items begin with an address too.
    input_count: Any
    inputs: Any  # the field that takes the array's address, its rank, and its shape and strides
    output_count: Any
    outputs: Any  # the field, and the arguments of `empty`
    run_count: Any
    runs: Any  # the function, and the fields that it takes


def make_entry(
    runs: Sequence[tuple[int, array]],
    inputs: Sequence[tuple[int, np.ndarray]],
    outputs: Sequence[tuple[int, tuple[int, ...]]],
    lock: Any,
    status: StreamStatus,
    clock_field: int,
    steps: int,
) -> Entry:
    """Each run is a function's address and its fields. Each input or output has the address of its
    field, and an example or a shape.

    The entry keeps the fields alive, but not what they point to.
    """
    kept: list[Any] = [status, runs]

    def listed(*items: Sequence[int]) -> int:
        kept.append(array("q", chain(*items)))
        return address_of(kept[-1])

    def held(thing: object) -> int:
        kept.append(thing)
        return id(thing)

    def described(field: int, view: memoryview) -> list[int]:
        return [field, view.ndim, listed(view.shape or (), view.strides or ())]

    head = _TableHead._make(
        [
            *map(held, (None, tuple, np.ndarray, np.empty, lock.acquire, lock.release)),
            *(ctypes.addressof(status), clock_field, steps),
            *(len(inputs), listed(*(described(field, x.data) for field, x in inputs))),
            *(len(outputs), listed(*((field, held((shape, FLOAT32))) for field, shape in outputs))),
            *(len(runs), listed(*((function, address_of(fields)) for function, fields in runs))),
        ]
    )
    return _maker()((listed(head), kept))


def address_of(words: array) -> int:
    return words.buffer_info()[0]


class _PyMethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


@cache
def _maker() -> Callable[[tuple], Entry]:
    """A function that makes a built-in, from a tuple that starts with the address of its table."""

    def build() -> bytes:
        (text,) = print_modules([_EntryWriter().k], host(), apart=False)
        return compile_module(text + ENTER, level=2)

    api = ctypes.pythonapi
    symbols = {name: ctypes.cast(api[name], ctypes.c_void_p).value or 0 for name in PYTHON}
    code = MachineCode([cached(f"enter {host_key()}", build)], ["enter"], symbols)
    method = _PyMethodDef(b"enter", code.addresses["enter"], METH_O)
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, *[ctypes.py_object] * 2)
    new = prototype(("PyCFunction_NewEx", api))
    return lambda own: new(ctypes.addressof(method), (*own, code, method), __name__)


class _EntryWriter:
    """A kernel cannot return early. So each part runs only if `ok` says that none has failed."""

    def __init__(self) -> None:
        self.k = k = Kernel("attempt", "f32", 1)
        own, given, result = k.declare("self", "given", "result")
        self.view, self.ok = k.array(VIEW_WORDS, "int"), k.array(1, "int")
        table = self.python("PyLong_AsVoidPtr", self.python("PyTuple_GetItem", own, 0))
        self.head = head = _TableHead(*self.words(table, 0, len(_TableHead._fields)))

        self.store(0, result)  # If waiting for the lock is interrupted, the error is passed on.
        taken = self.python("PyObject_CallNoArgs", head.acquire)
        with k.when(taken):
            self.python("Py_DecRef", taken)
            self.ok[0] = outputs = self.python("PyTuple_New", head.output_count)
            self.require(k.eq(head.steps * k.load(head.status, 1, "i64"), 0))  # It is not waiting.
            self.take_inputs(given)
            self.make_outputs(outputs)
            with k.when(self.ok[0]):
                self.run()
                self.store(outputs, result)
                with k.when(k.eq(head.output_count, 1)):
                    self.store(self.python("PyTuple_GetItem", outputs, 0), result)
            with k.when(k.eq(self.ok[0], 0)):
                self.python("PyErr_Clear")
                self.store(head.none, result)
            self.python("Py_IncRef", k.load(result, 0, "i64"))
            self.python("Py_DecRef", outputs)
            self.python("Py_DecRef", self.python("PyObject_CallNoArgs", head.release))

    def take_inputs(self, given: Reg) -> None:
        """Checks the arrays, and puts their addresses in their fields."""
        k, count, x = self.k, self.head.input_count, self.k.array(1, "int")
        with k.when(k.gt(count, 1)):
            self.require(k.eq(self.python("PyObject_IsInstance", given, self.head.tuple), 1))
            with k.when(self.ok[0]):
                self.require(k.eq(self.python("PyTuple_Size", given), count))
        with k.loop(0, count) as i, k.when(self.ok[0]):
            x[0], (field, rank, layout) = given, self.words(self.head.inputs, i, 3)
            with k.when(k.gt(count, 1)):
                x[0] = self.python("PyTuple_GetItem", given, i)
            self.require(k.eq(self.python("PyObject_IsInstance", x[0], self.head.ndarray), 1))
            with self.viewing(x[0], field):
                letters = self.spelled(_load_two_bytes, self.view[VIEW_FORMAT])
                self.require(k.eq(letters, ord("f")))  # Another byte order would have a prefix.
                self.require(k.eq(self.view[VIEW_ADDRESS] % FLOAT32.itemsize, 0))
                self.require(k.eq(self.view[VIEW_RANK] // 2**32, rank))
                with k.when(self.ok[0]), k.loop(0, rank) as dim:
                    for word, at in (VIEW_SHAPE, dim), (VIEW_STRIDES, rank + dim):
                        found = k.load(self.view[word], dim, "i64")
                        self.require(k.eq(found, k.load(layout, at, "i64")))

    def make_outputs(self, outputs: Reg) -> None:
        """Fills the tuple with new arrays, and puts their addresses in their fields."""
        k = self.k
        with k.loop(0, self.head.output_count) as i, k.when(self.ok[0]):
            field, arguments = self.words(self.head.outputs, i, 2)
            self.ok[0] = y = self.python("PyObject_CallObject", self.head.empty, arguments)
            with self.viewing(y, field):
                pass
            self.python("PyTuple_SetItem", outputs, i, y)

    def run(self) -> None:
        k, head = self.k, self.head
        clock = k.load(head.status, 0, "i64")
        self.store(clock, head.clock_field)
        self.store(clock + head.steps, head.status)
        thread = self.python("PyEval_SaveThread")
        with k.loop(0, head.run_count) as i:
            self.spelled(_call_address, *self.words(head.runs, i, 2))
        self.python("PyEval_RestoreThread", thread)

    @contextmanager
    def viewing(self, x: Reg, field: Reg) -> Iterator[None]:
        """Puts an array's address in its field, and its buffer in `view` for a while. The address
        stays good after that, since the array itself is held until the call returns."""
        k, view = self.k, self.view.address()
        with k.when(self.ok[0]):
            self.require(k.eq(self.python("PyObject_GetBuffer", x, view, PYBUF_RECORDS_RO), 0))
            with k.when(self.ok[0]):
                self.store(self.view[VIEW_ADDRESS], field)
                yield
                self.python("PyBuffer_Release", view)

    def require(self, condition: Reg) -> None:
        self.ok[0] = self.k.where(condition, self.ok[0], 0)

    def words(self, items: Reg, index: Operand, size: int) -> list[Reg]:
        """An item of a list in the table, each of whose items has that many words."""
        return [self.k.load(items, index * size + i, "i64") for i in range(size)]

    def store(self, word: Operand, address: Reg) -> None:
        def spelling(a: Assembly, word: str, address: str) -> str:
            return a.put("void", f"store {word}, {a.convert('inttoptr', address, 'ptr')}")

        self.spelled(spelling, word, address)

    def python(self, name: str, *args: Operand) -> Reg:
        def spelling(a: Assembly, *operands: str) -> str:
            result = a.call(PYTHON[name], name, *operands)
            return a.convert("sext", result, "i64") if PYTHON[name] == "i32" else result

        return self.spelled(spelling, *args)

    def spelled(self, spelling: Callable[..., str], *args: Operand) -> Reg:
        return self.k.emit("spelled", [*map(self.k.integer, args)], "int", False, spelling=spelling)


def _load_two_bytes(a: Assembly, address: str) -> str:
    pointer = a.convert("inttoptr", address, "ptr")
    return a.convert("zext", a.put("i16", f"load i16, {pointer}, align 1"), "i64")


def _call_address(a: Assembly, function: str, argument: str) -> str:
    return a.put("void", f"call void {bare(a.convert('inttoptr', function, 'ptr'))}({argument})")
