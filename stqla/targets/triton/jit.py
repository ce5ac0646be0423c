"""Every call to Triton, which is imported only when a layer that needs it first meets a GPU."""

import linecache
import re
import subprocess
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from hashlib import sha256
from importlib import import_module
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

PRELUDE = Path(__file__).with_name("prelude.template").read_text(encoding="utf-8")
REGISTERS = 255  # of a thread. Unless it is told so, the assembler may stop well short, and spill.
VECTOR = 16  # bytes that a thread moves at once, if they are aligned
POINTERS = {"bool": "*i8", "f16": "*fp16", "bf16": "*bf16", "f32": "*fp32", "i64": "*i64"}


class Formal(NamedTuple):
    """A parameter of a kernel."""

    type: str  # in Triton's spelling
    multiple: int = 1  # The compiler may assume that every argument is a multiple of this.


class Setting(NamedTuple):
    warps: int
    stages: int  # turns of a loop whose loads are in shared memory together


class DeviceLimits(NamedTuple):
    capability: int  # such as 90
    shared_bytes: int  # for one block


class PrintedKernel(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def text(self) -> str: ...


K = TypeVar("K", bound=PrintedKernel)


@dataclass(frozen=True)
class Fitted(Generic[K]):
    kernel: K
    compiled: Any
    spilled: int  # bytes for each thread


def is_installed() -> bool:
    try:
        import_module("triton")
    except ImportError:
        return False
    return True


@cache
def functions(text: str) -> dict[str, Any]:
    """Defines the functions of a text. Triton reads their source from `linecache`."""
    name = f"stqla_{sha256(text.encode()).hexdigest()[:16]}"
    linecache.cache[f"{name}.py"] = len(text), None, text.splitlines(keepends=True), f"{name}.py"
    found: dict[str, Any] = {"__name__": name}
    exec(compile(text, f"{name}.py", "exec"), found)
    return found


def compile_for(
    text: str,
    name: str,
    parameters: list[Formal],
    precision: str,
    setting: Setting,
    capability: int,
) -> Any:
    """It needs no GPU, and Triton keeps the result on disk. The kernel's last parameter, which
    is not among these, is the constant `precision`."""
    compiler, function = import_module("triton.compiler"), functions(f"{PRELUDE}\n\n{text}")[name]
    types = [*(parameter.type for parameter in parameters), "constexpr"]
    signature = dict(zip(function.arg_names, types, strict=True))
    multiples = {n: p.multiple for n, p in enumerate(parameters) if p.multiple > 1}
    hints = {(n,): [["tt.divisibility", multiple]] for n, multiple in multiples.items()}
    source = compiler.ASTSource(function, signature, {function.arg_names[-1]: precision}, hints)
    target = import_module("triton.backends.compiler").GPUTarget("cuda", capability, 32)
    options = {"num_warps": setting.warps, "num_stages": setting.stages, "maxnreg": REGISTERS}
    # Triton warns unless it is told whether to fuse. Its functions must keep denormals, as C's do.
    rounding = {"enable_fp_fusion": True, "enable_reflect_ftz": False}
    return compiler.compile(source, target, options | rounding)


def fitted(
    candidates: Iterable[tuple[K, list[Formal], Setting]], precision: str, limits: DeviceLimits
) -> Fitted[K] | None:
    """Compiles the candidates in turn. Gives the first that fits the device and spills nothing, or
    else the one that spills least."""
    found = []
    for kernel, formals, setting in candidates:
        options = precision, setting, limits.capability
        compiled = compile_for(kernel.text, kernel.name, formals, *options)
        if compiled.metadata.shared <= limits.shared_bytes:  # Triton's compiler does not check.
            found.append(Fitted(kernel, compiled, spilled_bytes(compiled)))
            if not found[-1].spilled:
                break
    return min(found, key=lambda each: each.spilled, default=None)


def spilled_bytes(compiled: Any) -> int:
    """The size of each thread's stack, as the `cuobjdump` in Triton's wheel reports it."""
    with tempfile.TemporaryDirectory() as folder:
        image = Path(folder, "kernel.cubin")
        image.write_bytes(compiled.asm["cubin"])
        command = [import_module("triton").knobs.nvidia.cuobjdump.path, "-res-usage", image]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return int(re.findall(r"STACK:(\d+)", usage)[0])
