"""What generated code needs to know of the processor that will run it."""

from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm


@dataclass(frozen=True)
class Processor:
    """Described in LLVM's terms."""

    triple: str
    name: str
    features: tuple[str, ...]  # such as "+avx2" and "-avx512f"

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def vector_bytes(self) -> int:
        return 64 if "+avx512f" in self.features else 32 if "+avx" in self.features else 16

    @property
    def vector_registers(self) -> int:
        return 32 if self.is_arm or "+avx512f" in self.features else 16

    def has_masked_moves(self, element_bytes: int) -> bool:
        """Whether one instruction loads or stores only some lanes of a vector."""
        return ("+avx" if element_bytes >= 4 else "+avx512bw") in self.features

    @property
    def converts_f16(self) -> bool:
        return self.is_arm or "+f16c" in self.features


def host() -> Processor:
    return _detect()


@cache
def _detect() -> Processor:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = sorted(llvm.get_host_cpu_features().items())
    flags = tuple(("+" if present else "-") + feature for feature, present in features)
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), flags)
