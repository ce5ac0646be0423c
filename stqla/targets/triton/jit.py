"""Every call to Triton, which is imported only when a layer that needs it first meets a GPU."""

import linecache
import re
import subprocess
import tempfile
from collections.abc import Iterable
from functools import cache
from hashlib import sha256
from importlib import import_module
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

PRELUDE = Path(__file__).with_name("prelude.template").read_text(encoding="utf-8")
REGISTERS = 255  # of a thread. Unless it is told so, the assembler may stop well short, and spill.
VECTOR = 16  # bytes that a thread moves at once, if they are aligned
POINTERS = {
    "bool": "*i8",
    "u8": "*u8",
    "f16": "*fp16",
    "bf16": "*bf16",
    "f32": "*fp32",
    "i64": "*i64",
}


class Formal(NamedTuple):
    type: str  # in Triton's spelling
    multiple: int = 1  # of which every argument is


class Setting(NamedTuple):
    warps: int
    stages: int  # turns of a loop whose loads are in shared memory together


def is_installed() -> bool:
    try:
        import_module("triton")
    except ImportError:
        return False
    return True


@cache
def functions(text: str) -> dict[str, Any]:
    """Triton reads a function's source as a traceback would, so that is where the text is put."""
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
    """It needs no GPU, and Triton keeps the result on disk. The last argument is `precision`."""
    compiler, function = import_module("triton.compiler"), functions(f"{PRELUDE}\n\n{text}")[name]
    types = [*(parameter.type for parameter in parameters), "constexpr"]
    source = compiler.ASTSource(
        function,
        dict(zip(function.arg_names, types, strict=True)),
        {function.arg_names[-1]: precision},
        {
            (n,): [["tt.divisibility", p.multiple]]
            for n, p in enumerate(parameters)
            if p.multiple > 1
        },
    )
    target = import_module("triton.backends.compiler").GPUTarget("cuda", capability, 32)
    options = {"num_warps": setting.warps, "num_stages": setting.stages, "maxnreg": REGISTERS}
    # Triton warns unless it is told whether to fuse. Its functions must keep denormals, as C's do.
    rounding = {"enable_fp_fusion": True, "enable_reflect_ftz": False}
    return compiler.compile(source, target, options | rounding)


def fitted(tries: Iterable[tuple[T, Any]], shared_bytes: int) -> tuple[int, T, Any] | None:
    """Of some kernels and what they compile to, the first that fits the device and spills nothing,
    or else the one that spills least. The bytes that it spills come first."""
    found = []
    for kernel, compiled in tries:
        if compiled.metadata.shared <= shared_bytes:  # Triton would accept any.
            found.append((spilled_bytes(compiled), kernel, compiled))
            if not found[-1][0]:
                break
    return min(found, key=itemgetter(0), default=None)


def spilled_bytes(compiled: Any) -> int:
    """For each thread. Triton's wheel has the tool that tells."""
    with tempfile.TemporaryDirectory() as folder:
        image = Path(folder, "kernel.cubin")
        image.write_bytes(compiled.asm["cubin"])
        command = [import_module("triton").knobs.nvidia.cuobjdump.path, "-res-usage", image]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return int(re.findall(r"STACK:(\d+)", usage)[0])
