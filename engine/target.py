"""The target processor of code generation."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """`name` and `features` are in LLVM's notation. `itemsize` is the float size in bytes."""

    is_x86: bool
    name: str
    features: str
    itemsize: int

    def has_feature(self, feature: str) -> bool:
        return f"+{feature}," in f"{self.features},"

    @property
    def has_fma(self) -> bool:
        """Whether the processor has a fused multiply-add instruction."""
        return not self.is_x86 or self.has_feature("fma")

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has_feature("avx512vl") else 32 if self.has_feature("avx") else 16

    @property
    def lanes(self) -> int:
        """The number of elements in a vector register."""
        return self.vector_bytes // self.itemsize

    @property
    def register_count(self) -> int:
        return 16 if self.is_x86 and not self.has_feature("avx512vl") else 32
