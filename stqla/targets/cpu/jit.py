"""Compiles kernels for this processor, in process, with LLVM."""

import ctypes
import ctypes.util
from collections.abc import Iterable
from functools import cache

import llvmlite.binding as llvm
import torch

from stqla.codegen.kernel import Kernel
from stqla.targets.cpu.printer import print_module


@cache
def host_features() -> dict[str, bool]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.get_host_cpu_features()


def vector_registers() -> tuple[int, int]:
    """Their width in bytes, and their number."""
    features = host_features()
    if features.get("avx512f"):
        return 64, 32
    if features.get("avx"):
        return 32, 16
    return 16, 16 if features.get("sse2") else 32


class Module:
    """Machine code, which lives as long as this object does."""

    def __init__(self, kernels: Iterable[Kernel], linked: "Module | None" = None) -> None:
        features = host_features().flatten()  # type: ignore[attr-defined]
        # An engine takes its target machine over, so each needs a new one.
        machine = llvm.Target.from_default_triple().create_target_machine(
            cpu=llvm.get_host_cpu_name(), features=features, opt=2, jit=True
        )
        module = llvm.parse_assembly(print_module(kernels))
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        _optimise(module, machine)

        # LLVM would link a missing function as null, and crash when it is called.
        for function in module.functions:
            if function.is_declaration and not function.name.startswith("llvm."):
                address = linked and linked.address(function.name)
                llvm.add_symbol(function.name, address or _library_address(function.name))
        self._engine = llvm.create_mcjit_compiler(module, machine)
        self._engine.finalize_object()
        self._names = {f.name for f in module.functions if not f.is_declaration}

    def address(self, name: str) -> int:
        """A function's address, or 0 if it is not defined here."""
        return self._engine.get_function_address(name) if name in self._names else 0


def _optimise(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    """The kernels are vectorised already, so a few passes do as well as all, in far less time."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_dead_code_elimination_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))


def _library_address(name: str) -> int:
    """PyTorch's extension depends on its own libraries, libc and libm, so it finds all three."""
    function = getattr(ctypes.CDLL(torch._C.__file__), name)
    return ctypes.cast(function, ctypes.c_void_p).value or 0
