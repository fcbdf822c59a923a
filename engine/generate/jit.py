"""Compiling LLVM IR to machine code in this process, with llvmlite. Nothing is written to disk."""

import ctypes
import functools
import os
import platform
import sys
import threading
import weakref
from types import ModuleType
from typing import Protocol

from ..graph import Unreplayable
from ..target import Target
from .libm import LIBM_FUNCTIONS, SYMBOL_PREFIX
from .stack import check_frame_sizes

# BPROP_CPU may name one of these x86-64 levels, to use fewer features than the processor has.
_AVX2 = "+sse4.2,+avx,+avx2,+fma"
_LEVELS = {
    "x86-64": "",
    "x86-64-v3": _AVX2,
    "x86-64-v4": f"{_AVX2},+avx512f,+avx512vl,+avx512dq,+avx512bw",
}

#: Held during compilation and around every call into llvmlite. `os.fork` acquires it too, so a
#: child process never inherits this lock, or llvmlite's, from a thread that it does not have.
compile_lock = threading.RLock()
if sys.platform != "win32":
    os.register_at_fork(
        before=compile_lock.acquire,
        after_in_parent=compile_lock.release,
        after_in_child=compile_lock.release,
    )


def find_target(itemsize: int) -> Target:
    """Return the target for floats of `itemsize` bytes. Raise `Unreplayable` if unsupported."""
    with compile_lock:
        return _detect_target(itemsize, os.environ.get("BPROP_CPU", ""))


@functools.cache
def _detect_target(itemsize: int, level: str) -> Target:
    llvm, machine = _load_llvm(), platform.machine().lower()
    is_x86 = machine in ("x86_64", "amd64")
    if not is_x86 and machine not in ("aarch64", "arm64"):
        raise Unreplayable(f"the compiler does not support the architecture {machine!r}")
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # some systems do not report their features
        features = ""
    host = Target(is_x86, llvm.get_host_cpu_name(), features, itemsize)
    if not level:
        return host
    required_features = [feature[1:] for feature in _LEVELS.get(level, "").split(",") if feature]
    if level not in _LEVELS or not is_x86 or not all(map(host.has_feature, required_features)):
        raise ValueError(
            f"BPROP_CPU is {level!r}; expected one of {', '.join(_LEVELS)} that this processor "
            "supports"
        )
    return Target(True, level, _LEVELS[level], itemsize)


@functools.cache
def _load_llvm() -> ModuleType:
    try:
        from llvmlite import binding

        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        binding.check_jit_execution()
        for symbol, function in _load_external_functions().items():
            binding.add_symbol(symbol, ctypes.cast(function, ctypes.c_void_p).value)
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        raise Unreplayable(f"the compiler needs llvmlite, which failed to load: {error}") from None
    return binding


def _load_external_functions() -> dict[str, ctypes._NamedFuncPointer]:
    """Return the functions that generated code may call, by symbol name."""
    libm = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
    names = [name + suffix for name in LIBM_FUNCTIONS for suffix in ("", "f")]
    functions = {SYMBOL_PREFIX + name: libm[name] for name in names}
    if sys.platform == "win32":  # LLVM calls this stack probe for each frame over 4 KiB
        functions["__chkstk"] = ctypes.CDLL("ntdll")["__chkstk"]
    return functions


class Closable(Protocol):
    def close(self) -> None: ...


class MachineCode:
    """A compiled LLVM module. Its memory is freed when this object is garbage-collected."""

    def __init__(self, text: str, target: Target) -> None:
        with compile_lock:
            llvm = _load_llvm()
            machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
                cpu=target.name, features=target.features, opt=1, jit=True
            )

            def emit_assembly(source: str) -> str:
                with llvm.create_context() as context, llvm.parse_assembly(source, context) as copy:
                    return machine.emit_assembly(copy)

            check_frame_sizes(text, target, emit_assembly)
            context = llvm.create_context()  # a shared context would never free the constants
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(text, context), machine)
            self._engine.finalize_object()
        # The engine must close before its context. Neither closes at exit: a thread may still run.
        weakref.finalize(self, _close_all, self._engine, context).atexit = False

    def get_address(self, name: str) -> int:
        with compile_lock:
            return self._engine.get_function_address(name)


def _close_all(*resources: Closable) -> None:
    with compile_lock:
        for resource in resources:
            resource.close()
