"""An upper bound on the stack frames of generated functions.

A frame holds only spilled registers, and generated functions do not recurse. LLVM has no API that
reports a frame's size, so the size is read from the function's prologue in the assembly.
"""

import re
from collections.abc import Callable

from ..graph import Unreplayable
from ..target import Target

MAX_FRAME_BYTES = 256 * 1024  # a quarter of the smallest default stack of a Python thread


def check_frame_sizes(ir_text: str, target: Target, emit_assembly: Callable[[str], str]) -> None:
    """Raise `Unreplayable` if a function in `ir_text` has a frame over `MAX_FRAME_BYTES`.

    `emit_assembly` compiles LLVM IR to assembly. It is not called if each function would fit even
    with a stack slot for every one of its values.
    """
    value_count = max(function.count(" = ") for function in ir_text.split("\ndefine "))
    if value_count * target.vector_bytes <= MAX_FRAME_BYTES:
        return
    # Without stack probes, the prologue has the same form on every operating system.
    assembly = emit_assembly(ir_text.replace("nounwind", 'nounwind "no-stack-arg-probe"'))
    if (frame_bytes := parse_max_frame_size(assembly)) > MAX_FRAME_BYTES:
        raise Unreplayable(
            f"the compiled code needs a stack frame of {frame_bytes:,} bytes; "
            f"the limit is {MAX_FRAME_BYTES:,}"
        )


def parse_max_frame_size(assembly: str) -> int:
    """Return the largest frame in x86-64 or Arm assembly, in bytes; on Arm, rounded to 4 KiB."""
    x86_sizes = [int(size) for size in re.findall(r"subq\s+\$(\d+), %rsp", assembly)]
    arm_pages = re.findall(r"sub\s+\w+, sp, #(\d+), lsl #12", assembly)
    return max([0, *x86_sizes, *((int(count) + 1) * 4096 for count in arm_pages)])
