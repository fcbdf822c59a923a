"""Compiled code and the operating system: forking, stack probes and the frame size limit."""

import ctypes
import multiprocessing
import threading

import numpy as np
import pytest
from llvmlite import binding

from bprop.engine import Unreplayable
from bprop.engine.generate import driver, jit, stack


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs os.fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:.*fork:RuntimeWarning")
def test_child_forked_during_compilation_can_compile(run_compiled):
    is_in_llvm, has_forked = threading.Event(), threading.Event()
    x = np.arange(7.0)

    def pause_in_llvm():
        if threading.current_thread() is compiler and not is_in_llvm.is_set():
            is_in_llvm.set()
            has_forked.wait(timeout=0.5)  # the wait times out if the fork blocks on the compilation

    def compile_in_child():
        np.testing.assert_array_equal(run_compiled(lambda a: a * a - a * 41 * a, x), -40 * x * x)

    jit.find_target(8)
    compiler = threading.Thread(
        target=run_compiled, args=[lambda a: np.tanh(a[1:] * a[:-1] * a[3]), x]
    )
    child = multiprocessing.get_context("fork").Process(target=compile_in_child, daemon=True)
    callbacks = pause_in_llvm, lambda: None
    binding.ffi.register_lock_callback(*callbacks)
    try:
        compiler.start()
        assert is_in_llvm.wait(timeout=60)
        child.start()
        has_forked.set()
        compiler.join()
        child.join(timeout=60)
        assert child.exitcode == 0
    finally:
        binding.ffi.unregister_lock_callback(*callbacks)
        if child.is_alive():
            child.kill()


def build_spilling_module(target, vector_count):
    """Return IR whose `@reverse` loads all `vector_count` vectors before its first store."""
    vector = f"<{target.lanes} x double>"
    lines = ["define void @reverse(ptr %array) #0 {"]
    for index in range(vector_count):
        lines.append(f"%p{index} = getelementptr {vector}, ptr %array, i64 {index}")
        lines.append(f"%v{index} = load volatile {vector}, ptr %p{index}, align 8")
    for index in range(vector_count):
        lines.append(
            f"store volatile {vector} %v{index}, ptr %p{vector_count - 1 - index}, align 8"
        )
    return driver.emit_runtime(target, "\n".join([*lines, "ret void", "}"]), has_table=False)


def test_function_with_a_stack_frame_larger_than_one_page_executes():
    target = jit.find_target(8)
    code = jit.MachineCode(build_spilling_module(target, 400), target)
    array = np.arange(400.0 * target.lanes).reshape(400, -1)
    expected = array[::-1].copy()
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(code.get_address("reverse"))(array.ctypes.data)
    np.testing.assert_array_equal(array, expected)


def test_stack_frame_larger_than_one_page_is_probed_on_windows():
    target = jit.find_target(8)
    triple = f"{'x86_64' if target.is_x86 else 'aarch64'}-pc-windows-msvc"
    machine = binding.Target.from_triple(triple).create_target_machine(target.name, target.features)
    module = binding.parse_assembly(build_spilling_module(target, 400))
    module.triple = triple
    assert "__chkstk" in machine.emit_assembly(module)


def test_stack_frame_exceeding_the_size_limit_is_rejected(monkeypatch):
    target = jit.find_target(8)
    ir_text = build_spilling_module(target, 400)
    monkeypatch.setattr(stack, "MAX_FRAME_BYTES", 600 * target.vector_bytes)
    assert jit.MachineCode(ir_text, target).get_address("reverse")
    monkeypatch.setattr(stack, "MAX_FRAME_BYTES", 300 * target.vector_bytes)
    with pytest.raises(Unreplayable, match=r"stack frame of [\d,]+ bytes"):
        jit.MachineCode(ir_text, target)
