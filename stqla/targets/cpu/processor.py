"""What generated code needs to know of the processor that will run it."""

from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm

# LLVM does not list bfloat16 among an ARM's features. These cores have its dot product.
BF16_ARM_CORES = ("neoverse-v1", "neoverse-v2", "neoverse-v3", "neoverse-n2", "neoverse-n3")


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

    @property
    def is_amd(self) -> bool:
        return "+sse4a" in self.features

    @property
    def has_large_l1(self) -> bool:
        """Whether its nearest cache has 48 KB and not 32, as from Zen 5 and from Ice Lake on."""
        return ("+avxvnni" if self.is_amd else "+avx512vbmi2") in self.features

    def has_masked_moves(self, element_bytes: int, stores: bool = False) -> bool:
        """Whether one quick instruction loads, or stores, only some lanes of a vector."""
        is_slow = element_bytes < 4 or (stores and self.is_amd)
        return ("+avx512bw" if is_slow else "+avx") in self.features

    @property
    def bf16_dot(self) -> str | None:
        """The intrinsic that adds products of pairs of bfloat16 to a vector of float32, if any."""
        if "+avx512bf16" in self.features:
            return "llvm.x86.avx512bf16.dpbf16ps.512"
        return "llvm.aarch64.neon.bfdot.v4f32.v8bf16" if self.name in BF16_ARM_CORES else None

    @property
    def multiplies_bf16(self) -> bool:
        """Whether matrix products are faster with their factors in bfloat16. Intel's dot product
        takes about twice as long as the multiply-adds that it would replace."""
        return self.bf16_dot is not None and (self.is_amd or self.is_arm)

    @property
    def has_slow_denormals(self) -> bool:
        """Intel's cores take a hundred times as long over a denormal. AMD's and ARM's do not."""
        return not (self.is_arm or self.is_amd)

    @property
    def converts_f16(self) -> bool:
        return self.is_arm or "+f16c" in self.features


def host() -> Processor:
    """The processor at hand. Tests replace `_detect` to compile for others."""
    return _detect()


@cache
def _detect() -> Processor:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = sorted(llvm.get_host_cpu_features().items())
    flags = tuple(("+" if present else "-") + feature for feature, present in features)
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), flags)
