"""Compiles kernels to an object file with LLVM, and loads such files into this process.

Each compilation has its own context, and each loaded file its own linker. So the bytes do not
depend on what was compiled before, and dropped code is freed. llvmlite's own lock guards LLVM.
"""

import sys
import weakref
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import cache

import llvmlite.binding as llvm

from stqla.codegen.kernel import Kernel
from stqla.targets.cpu.printer import print_modules
from stqla.targets.cpu.processor import host

# LLVM's newer linker keeps a file's sections within reach of each other, which ARM code needs.
# llvmlite does not offer it on Windows.
JIT_LINK = sys.platform != "win32"


def host_key() -> str:
    """All that shapes an object file, apart from its kernels."""
    return f"{host()} LLVM {llvm.llvm_version_info}"


def compile_objects(kernels: Iterable[Kernel]) -> list[bytes]:
    """Relocatable object files for this processor.

    If a kernel is written in pieces, those do all its arithmetic. What is left is long and only
    finds addresses, so it is not worth optimising.
    """
    *callers, arithmetic = print_modules(kernels, host(), apart=True)
    return [
        *(compile_module(text, level=0) for text in callers),
        compile_module(arithmetic, level=2),
    ]


def compile_module(text: str, level: int) -> bytes:
    """The object file for some LLVM assembly."""
    with (
        llvm.create_context() as context,
        llvm.parse_assembly(text, context) as module,
        _target_machine(level) as machine,
        llvm.create_pipeline_tuning_options() as options,
        llvm.create_pass_builder(machine, options) as builder,
    ):
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        if level:
            _passes().run(module, builder)
        return machine.emit_object(module)


class MachineCode:
    """Loaded object files. The `addresses` of its exports hold as long as this object lives.

    It may call the outside `symbols`, and the exports of `linked`. Any other call, like an export
    that it does not define, raises a RuntimeError here.
    """

    def __init__(
        self,
        object_files: Iterable[bytes],
        exports: Iterable[str],
        symbols: Mapping[str, int],
        linked: "MachineCode | None" = None,
    ) -> None:
        exports, builder = list(exports), llvm.JITLibraryBuilder()
        for object_file in object_files:
            builder.add_object_img(object_file)
        for name, address in {**symbols, **(linked.addresses if linked else {})}.items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        with ExitStack() as stack, _target_machine() as machine:
            jit = stack.enter_context(llvm.create_lljit_compiler(machine, use_jit_link=JIT_LINK))
            library = stack.enter_context(builder.link(jit, "kernels"))
            # LLVM's objects must go in this order, and not at exit, when a thread may still run.
            weakref.finalize(self, stack.pop_all().close).atexit = False
        self.addresses: dict[str, int] = {name: library[name] for name in exports}
        self._linked = linked


def _target_machine(level: int = 2) -> llvm.TargetMachine:
    processor = host()
    # The default model spends a register on the address of each constant. The small one needs a
    # linker that keeps sections close, and has been tried only on x86.
    is_small = JIT_LINK and not processor.is_arm
    return llvm.Target.from_triple(processor.triple).create_target_machine(
        cpu=processor.name,
        features=",".join(processor.features),
        opt=level,
        reloc="pic" if is_small else "default",
        codemodel="small" if is_small else "jitdefault",
        jit=True,
    )


@cache  # llvmlite never frees a pass manager, so all compilations share one.
def _passes() -> llvm.ModulePassManager:
    """The kernels are vectorised already, so a few passes do as well as all, in far less time."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_dead_code_elimination_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    return passes
