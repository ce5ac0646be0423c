"""Translates PTX into calls of the functions in instructions.h, which warps.cpp then runs."""

import ctypes
import re
import threading
from array import array
from functools import cache

from tests.cuda.native import build

POSITION = ["%tid.x", "%ntid.x", "%ctaid.x", "%ctaid.y", "%nctaid.x", "%nctaid.y"]
OPERANDS = 7  # of an `Instruction`
POISON = 2**64 - 1  # a NaN in any format

FUNCTION = re.compile(
    r"^(?:\.visible )?\.(entry|func) +(?:\((.*)\) )?(\w+)\(([^)]*)\)[^{;]*\{(.*(?:\n.*)*?)\n\}$",
    re.MULTILINE,
)
TABLE = re.compile(r"^\.global \.align \d+ \.b8 ([\w$]+)\[(\d+)\](?: = \{(.*)\})?;", re.MULTILINE)
VARIABLE = re.compile(r"\.(?:param|local) (?:\.align \d+ )?\.[bfsu](\d+)\s+(\w+)(?:\[(\d+)\])?")
SHARED = re.compile(r"\.shared \.align 16 \.b8 (\w+)\[(\d+)\]")
# A brace, a label, or all up to a semicolon.
STATEMENT = re.compile(r"[{}]|[$\w]+:|[^\s;][^;]*")
WORD = re.compile(r"[^\s,|{}()\[\]]+")
ADDRESS = re.compile(r"\[([^\]+]+)(?:\+([^\]]+))?\]")
NUMBER = re.compile(r"0[fd]([0-9A-F]+)|(-?(?:0x[0-9A-Fa-f]+|0|[1-9]\d*))U?")

_running = threading.Lock()  # warps.cpp has one warp's worth of threads.


class Fault(Exception):
    """A kernel did what a device forbids, or what this machine does not know."""


@cache
def _machine():
    flags = ["-O1", "-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off"]
    machine = ctypes.CDLL(build("warps", *flags))
    machine.run_grid.argtypes, machine.run_grid.restype = [ctypes.c_void_p] * 3, ctypes.c_char_p
    return machine


@cache
def _operation(opcode):
    """The address of the function that carries it out."""
    name = opcode
    if name.startswith(("ld.", "st.")):  # Many of these differ in nothing that matters here.
        name = name.replace(".param.", ".local.").replace(".global.nc.", ".global.")
        name = re.sub(
            r"\.[fsu](?=\d+$)" if name[0] == "s" else r"\.[fu](?=\d+$)|\.s(?=64)", ".b", name
        )
    if not (function := getattr(_machine(), "ptx_" + name.replace(".", "_"), None)):
        raise Fault(f"unknown PTX instruction {opcode}: add it to instructions.h")
    return ctypes.cast(function, ctypes.c_void_p).value


def _address(numbers):
    return numbers.buffer_info()[0]


class Module:
    def __init__(self, text):
        text = re.sub(r"//.*", "", text)
        self.tables = {
            name: _aligned(bytes(map(int, re.findall(r"\d+", values))).ljust(int(size), b"\0"))
            for name, size, values in TABLE.findall(text)
        }
        self.entries, self.functions = {}, {}
        for kind, result, name, parameters, body in FUNCTION.findall(text):
            found = self.entries if kind == "entry" else self.functions
            found[name] = (f"{result} {parameters}", body)
        self.kernel = cache(lambda name: Kernel(self, name))


def _aligned(data):
    return (ctypes.c_longdouble * -(-len(data) // 16)).from_buffer_copy(
        data + bytes(-len(data) % 16)
    )


class Kernel:
    """An entry and the functions that it calls. None is recursive, so each has fixed registers."""

    def __init__(self, module, name):
        self.module, self.name = module, name
        self.code, self.statements = array("Q"), []
        self.registers = array("Q", [0] * len(POSITION))
        self.shared = {name: i for i, name in enumerate(POSITION)}  # the registers of all functions
        for table, data in module.tables.items():
            self.shared[table] = self.register(ctypes.addressof(data))
        self.variables, self.private_bytes = array("Q"), 0  # the start and size of each
        self.shared_bytes = 0  # of its one array in shared memory
        self.zero = self.register(0)
        self.callees, self.pending = {}, []

        parameters, body = module.entries[name]
        names = self.declare(parameters)
        if len(names) != 1 or self.private_bytes > 4096:
            raise Fault(f"{name} must have one argument, of at most 4096 bytes")
        self.translate(body, names, None)
        while self.pending:
            body, names, start, back = self.pending.pop()
            self.registers[start] = len(self.statements)
            self.translate(body, names, back)

    def register(self, value=POISON):
        self.registers.append(value)
        return len(self.registers) - 1

    def declare(self, text):
        """Makes room for variables. Each name stands for a register that holds an address."""
        names = {}
        for bits, name, count in VARIABLE.findall(text):
            size = int(bits) // 8 * int(count or 1)
            self.variables.extend([self.private_bytes, size])
            self.private_bytes += size + -size % 16
            names[name] = self.register(len(self.variables) // 2 << 48)
        return names

    def translate(self, body, parameters, back):
        """`back` is the register that says where a function returns to."""
        names, outer = {**self.shared, **parameters}, []

        def find(word):
            if word not in names:
                if not (number := NUMBER.fullmatch(word)):
                    raise Fault(f"unknown PTX operand {word}")
                value = int(number[1], 16) if number[1] else int(number[2], 0)
                names[word] = self.register(value % 2**64)
            return names[word]

        def define(new):
            if outer:
                outer[-1] = {name: names.get(name) for name in new} | outer[-1]
            names.update(new)

        statements = STATEMENT.findall(body)
        define({each[:-1]: self.register() for each in statements if each[-1] == ":"})
        for each in statements:
            if each == "{":
                outer.append({})  # what the names that this block declares meant before
            elif each == "}":
                for name, before in outer.pop().items():
                    del names[name]
                    names.update({} if before is None else {name: before})
            elif each[-1] == ":":
                self.registers[names[each[:-1]]] = len(self.statements)
            elif each.startswith(".reg "):
                for word in WORD.findall(each)[2:]:
                    stem, _, count = word.rstrip(">").partition("<")
                    words = [f"{stem}{i}" for i in range(int(count))] if count else [word]
                    define({word: self.register() for word in words})
            elif each.startswith((".param ", ".local ")):
                define(self.declare(each))
            elif (shared := SHARED.fullmatch(each)) and not self.shared_bytes:
                self.shared_bytes = int(shared[2])
                define({shared[1]: self.zero})
            elif not each.startswith(".pragma "):
                self.instruction(each, find, back)

    def instruction(self, text, find, back):
        spelled = ADDRESS.sub(lambda m: f"{m[1]} {m[2] or 0}", text) if "[" in text else text
        opcode, *words = WORD.findall(spelled)
        guard = self.zero, 1
        if opcode[0] == "@":
            guard = find(opcode.lstrip("@!")), int("!" in opcode)
            opcode, *words = words
        if opcode in ("call", "call.uni"):
            steps = self.call(words, find)
        elif opcode == "ret" and back:
            steps = [("resume", back)]
        else:
            if opcode.startswith("mov.") and "{" in text:
                assert len(words) == 3, text
                opcode = ("pack" if text.rstrip()[-1] == "}" else "unpack") + opcode[3:]
            elif "|" in text and not opcode.startswith("shfl."):
                raise Fault(f"unknown PTX instruction {text}")
            operands = [*map(find, words)]
            if opcode.startswith("shfl.") and "|" not in text:
                operands.insert(1, self.register())
            steps = [(opcode, *operands)]
        for opcode, *operands in steps:
            padding = [self.zero] * (OPERANDS - len(operands))
            self.code.extend([_operation(opcode), *guard, *operands, *padding])
            self.statements.append(text)

    def call(self, words, find):
        """The callee's names for its result and parameters get the addresses of the caller's."""
        (name,) = (word for word in words if word in self.module.functions)
        if name not in self.callees:
            parameters, body = self.module.functions[name]
            names = {each: self.register() for _, each, _ in VARIABLE.findall(parameters)}
            self.callees[name] = (body, names, self.register(), self.register())
            self.pending.append(self.callees[name])
        _, names, start, back = self.callees[name]
        pairs = zip(names.values(), (find(word) for word in words if word != name), strict=True)
        return [*(("mov.b64", *pair) for pair in pairs), ("call", start, back)]

    def run(self, argument, x, y, threads, memory, descending):
        """`memory` has the start and size of each block that the kernel may touch."""
        tables = [(ctypes.addressof(t), ctypes.sizeof(t)) for t in self.module.tables.values()]
        ranges = array("Q", [n for pair in sorted([*memory, *tables]) for n in pair])
        sizes = self.private_bytes, self.shared_bytes
        counts = len(self.registers), len(self.variables) // 2, *sizes
        kernel = array("Q", [*map(_address, (self.code, self.registers, self.variables)), *counts])
        launch = array(
            "Q", [argument, _address(ranges), len(ranges) // 2, x, y, threads, descending]
        )
        where = array("Q", [0])
        with _running:
            fault = _machine().run_grid(*map(_address, (kernel, launch, where)))
        if fault:
            raise Fault(f"{fault.decode()} in {self.name}, at {self.statements[where[0]]}")
