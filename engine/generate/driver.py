"""The runtime around the kernels: the loop over the steps, and the worker threads.

The main thread publishes a partitioned call on the work queue as a job. Each thread claims any
unclaimed partitions, so no thread waits for a worker that has not started.
"""

from typing import NamedTuple

from ..optimise.kernels import CALL_TABLE, RANDOM_SAMPLES, ROW_INDICES, WORK_QUEUE
from ..target import Target
from .parallel import MAX_PARTITIONS

# Indices of the work queue's words, which are on separate cache lines. A job word packs a sequence
# number (high 32 bits) and a call-table index (low 32 bits). A negative value stops the worker
# threads.
JOB_WORD, _FINISHED_COUNT, _CLAIMS = 0, 16, 32
WORK_QUEUE_SIZE = _CLAIMS + 16 * MAX_PARTITIONS
# LLVM attribute groups. A function with `optnone` compiles twice as fast.
DEFAULT_ATTRIBUTES, OPTNONE_ATTRIBUTES = "#0", "#1"
_MAX_SPINS = 4000  # after this many idle spins, a worker yields to the operating system


class DriverOffsets(NamedTuple):
    """The arena offsets, in bytes, of the scalars that the driver reads or writes."""

    learning_rate: int
    phase: int
    nonfinite_flag: int
    result: int
    error_flag: int


def emit_runtime(target: Target, run_function: str, has_table: bool) -> str:
    """Return `run_function` with the functions and attribute groups that it needs."""
    definitions = [run_function, _emit_flush_to_zero(target)]
    if has_table:
        definitions += [_RUN_CALLS, _RUN_PARTITIONS, _emit_worker_loop(target)]
    attributes = "noinline nounwind"
    definitions.append(f"attributes {DEFAULT_ATTRIBUTES} = {{ {attributes} }}")
    definitions.append(f"attributes {OPTNONE_ATTRIBUTES} = {{ {attributes} optnone }}")
    return "\n".join(definitions)


def emit_single_step_driver(target: Target, offsets: DriverOffsets) -> str:
    """Return an `@run` that calls `@full`, and then `@after` to write the variables.

    `@after` is skipped if the error flag is set or the result is not finite. If one of its
    finiteness checks fails, `@rollback` restores the variables. `@run` returns the result, or NaN
    after an error or a rollback.
    """
    scalar_type, widen = ("float", "fpext") if target.itemsize == 4 else ("double", "bitcast")
    return f"""
define double @run(ptr %memory, ptr %frame) #0 {{
entry:
  %mode = call i32 @flush_to_zero()
  %result_ptr = getelementptr i8, ptr %memory, i64 {offsets.result}
  %error_flag_ptr = getelementptr i8, ptr %memory, i64 {offsets.error_flag}
  %nonfinite_ptr = getelementptr i8, ptr %memory, i64 {offsets.nonfinite_flag}
  store {scalar_type} 0.0, ptr %error_flag_ptr
  store {scalar_type} 0.0, ptr %nonfinite_ptr
  call void @full(ptr %memory, ptr %frame)
  %step_result = load {scalar_type}, ptr %result_ptr
  %error_flag = load {scalar_type}, ptr %error_flag_ptr
  %has_no_error = fcmp oeq {scalar_type} %error_flag, 0.0
  %checked = select i1 %has_no_error, {scalar_type} %step_result, {scalar_type} 0x7FF8000000000000
  %zero = fsub {scalar_type} %checked, %checked
  %is_finite = fcmp oeq {scalar_type} %zero, 0.0
  br i1 %is_finite, label %write, label %done
write:
  call void @after(ptr %memory, ptr %frame)
  %nonfinite = load {scalar_type}, ptr %nonfinite_ptr
  %is_valid = fcmp oeq {scalar_type} %nonfinite, 0.0
  br i1 %is_valid, label %done, label %revert
revert:
  call void @rollback(ptr %memory, ptr %frame)
  br label %done
done:
  %status = phi {scalar_type} [%checked, %entry], [%checked, %write], [0x7FF8000000000000, %revert]
  call void @set_mode(i32 %mode)
  %result = {widen} {scalar_type} %status to double
  ret double %result
}}"""


def emit_epoch_driver(
    target: Target, offsets: DriverOffsets, block_length: int, sample_bytes: tuple[int, int]
) -> str:
    """Return an `@run` that executes `%count` steps: `@full`, or `@last` at the end of an epoch.

    `sample_bytes` are the random sample sizes of `@full` and `@last`. `@before` and
    `@after` enclose each block of `block_length` steps.
    """
    scalar_type = "float" if target.itemsize == 4 else "double"
    narrow, widen = ("fptrunc", "fpext") if target.itemsize == 4 else ("bitcast", "bitcast")
    return f"""
define void @run(ptr %memory, ptr %frame, ptr %order, ptr %rates, ptr %totals,
                 i64 %first, i64 %count, i64 %per_epoch, i64 %epoch_bytes, i64 %batch_bytes) #0 {{
entry:
  %mode = call i32 @flush_to_zero()
  %rate_ptr = getelementptr i8, ptr %memory, i64 {offsets.learning_rate}
  %phase_ptr = getelementptr i8, ptr %memory, i64 {offsets.phase}
  %result_ptr = getelementptr i8, ptr %memory, i64 {offsets.result}
  %rows_ptr = getelementptr ptr, ptr %frame, i64 {ROW_INDICES}
  %samples_ptr = getelementptr ptr, ptr %frame, i64 {RANDOM_SAMPLES}
  %first_epoch = udiv i64 %first, %per_epoch
  %first_step = urem i64 %first, %per_epoch
  br label %epoch_start

epoch_start:
  %epoch = phi i64 [%first_epoch, %entry], [%next_epoch, %epoch_end]
  %begin = phi i64 [%first_step, %entry], [0, %epoch_end]
  %remaining = phi i64 [%count, %entry], [%next_remaining, %epoch_end]
  %requested_end = add i64 %begin, %remaining
  %ends_early = icmp ult i64 %requested_end, %per_epoch
  %end = select i1 %ends_early, i64 %requested_end, i64 %per_epoch
  %epoch_rate_ptr = getelementptr double, ptr %rates, i64 %epoch
  %epoch_rate = load double, ptr %epoch_rate_ptr
  %rate = {narrow} double %epoch_rate to {scalar_type}
  store {scalar_type} %rate, ptr %rate_ptr
  %total_ptr = getelementptr double, ptr %totals, i64 %epoch
  %initial_total = load double, ptr %total_ptr
  %epoch_offset = mul i64 %epoch, %epoch_bytes
  %epoch_rows = getelementptr i8, ptr %order, i64 %epoch_offset
  br label %step_start

step_start:
  %step = phi i64 [%begin, %epoch_start], [%next_step, %step_end]
  %total = phi double [%initial_total, %epoch_start], [%new_total, %step_end]
  %phase = phi i64 [0, %epoch_start], [%next_phase, %step_end]
  %batch_offset = mul i64 %step, %batch_bytes
  %rows = getelementptr i8, ptr %epoch_rows, i64 %batch_offset
  store ptr %rows, ptr %rows_ptr
  %phase_float = sitofp i64 %phase to {scalar_type}
  store {scalar_type} %phase_float, ptr %phase_ptr
  %next_step = add i64 %step, 1
  %is_last = icmp eq i64 %next_step, %per_epoch
  %is_phase_zero = icmp eq i64 %phase, 0
  %opens_block = and i1 %is_phase_zero, {"true" if block_length > 1 else "false"}
  br i1 %opens_block, label %open_block, label %run_step
open_block:
  call void @before(ptr %memory, ptr %frame)
  br label %run_step
run_step:
  %body = select i1 %is_last, ptr @last, ptr @full
  call void %body(ptr %memory, ptr %frame)
  %result = load {scalar_type}, ptr %result_ptr
  %wide_result = {widen} {scalar_type} %result to double
  %new_total = fadd double %total, %wide_result
  %sample_bytes = select i1 %is_last, i64 {sample_bytes[1]}, i64 {sample_bytes[0]}
  %samples = load ptr, ptr %samples_ptr
  %next_samples = getelementptr i8, ptr %samples, i64 %sample_bytes
  store ptr %next_samples, ptr %samples_ptr
  %is_end = icmp eq i64 %next_step, %end
  %index_in_block = urem i64 %next_step, {block_length}
  %is_block_full = icmp eq i64 %index_in_block, 0
  %is_block_end = or i1 %is_block_full, %is_end
  %closes_block = and i1 %is_block_end, {"true" if block_length > 1 else "false"}
  br i1 %closes_block, label %close_block, label %step_end
close_block:
  call void @after(ptr %memory, ptr %frame)
  br label %step_end
step_end:
  %incremented_phase = add i64 %phase, 1
  %next_phase = select i1 %is_block_end, i64 0, i64 %incremented_phase
  br i1 %is_end, label %epoch_end, label %step_start

epoch_end:
  store double %new_total, ptr %total_ptr
  %next_epoch = add i64 %epoch, 1
  %next_remaining = sub i64 %requested_end, %end
  %is_done = icmp eq i64 %next_remaining, 0
  br i1 %is_done, label %done, label %epoch_start
done:
  call void @set_mode(i32 %mode)
  ret void
}}"""


_LOAD_TABLE_AND_QUEUE = f"""\
  %table_ptr = getelementptr ptr, ptr %frame, i64 {CALL_TABLE}
  %table = load ptr, ptr %table_ptr
  %queue_ptr = getelementptr ptr, ptr %frame, i64 {WORK_QUEUE}
  %queue = load ptr, ptr %queue_ptr
  %finished_ptr = getelementptr i64, ptr %queue, i64 {_FINISHED_COUNT}"""

_RUN_CALLS = f"""
define internal void @run_calls(ptr %memory, ptr %frame, i64 %first, i64 %end) #0 {{
entry:
{_LOAD_TABLE_AND_QUEUE}
  br label %next_call
next_call:
  %entry_index = phi i64 [%first, %entry], [%next_entry_index, %call_end]
  %call = getelementptr i64, ptr %table, i64 %entry_index
  %length_ptr = getelementptr i64, ptr %call, i64 1
  %length = load i64, ptr %length_ptr
  %partition_count_ptr = getelementptr i64, ptr %call, i64 2
  %partition_count = load i64, ptr %partition_count_ptr
  %is_serial = icmp eq i64 %partition_count, 1
  br i1 %is_serial, label %serial, label %publish
serial:
  %kernel = load ptr, ptr %call
  %offsets = getelementptr i64, ptr %call, i64 3
  call void %kernel(ptr %memory, ptr %frame, ptr %offsets)
  br label %call_end
publish:
  %old_job = load i64, ptr %queue
  %old_sequence = lshr i64 %old_job, 32
  %sequence = add i64 %old_sequence, 1
  %high_bits = shl i64 %sequence, 32
  %job = or i64 %high_bits, %entry_index
  store atomic i64 0, ptr %finished_ptr monotonic, align 8
  store atomic i64 %job, ptr %queue release, align 8
  call void @run_partitions(ptr %memory, ptr %frame, i64 %job, i64 0)
  br label %wait
wait:
  %finished = load atomic i64, ptr %finished_ptr acquire, align 8
  %is_finished = icmp eq i64 %finished, %partition_count
  br i1 %is_finished, label %call_end, label %wait
call_end:
  %span = mul i64 %length, %partition_count
  %next_entry_index = add i64 %entry_index, %span
  %is_done = icmp eq i64 %next_entry_index, %end
  br i1 %is_done, label %done, label %next_call
done:
  ret void
}}"""

# Each thread starts at a different partition, and so usually gets data that it has cached. `%start`
# is the fraction of the partitions to skip, in units of 1/256.
_RUN_PARTITIONS = f"""
define internal void @run_partitions(ptr %memory, ptr %frame, i64 %job, i64 %start) #0 {{
entry:
{_LOAD_TABLE_AND_QUEUE}
  %claims = getelementptr i64, ptr %queue, i64 {_CLAIMS}
  %entry_index = and i64 %job, {2**32 - 1}
  %first_call = getelementptr i64, ptr %table, i64 %entry_index
  %length_ptr = getelementptr i64, ptr %first_call, i64 1
  %length = load i64, ptr %length_ptr
  %partition_count_ptr = getelementptr i64, ptr %first_call, i64 2
  %partition_count = load i64, ptr %partition_count_ptr
  %scaled = mul i64 %start, %partition_count
  %first_partition = lshr i64 %scaled, 8
  br label %next_partition
next_partition:
  %iteration = phi i64 [0, %entry], [%next_iteration, %partition_end]
  %unwrapped = add i64 %first_partition, %iteration
  %partition = urem i64 %unwrapped, %partition_count
  %claim_ptr = getelementptr [16 x i64], ptr %claims, i64 %partition
  %observed_claim = load atomic i64, ptr %claim_ptr monotonic, align 8
  %is_unclaimed = icmp slt i64 %observed_claim, %job
  br i1 %is_unclaimed, label %claim, label %partition_end
claim:
  %previous_claim = atomicrmw max ptr %claim_ptr, i64 %job acq_rel
  %has_claimed = icmp slt i64 %previous_claim, %job
  br i1 %has_claimed, label %work, label %partition_end
work:
  %entry_offset = mul i64 %partition, %length
  %call = getelementptr i64, ptr %first_call, i64 %entry_offset
  %kernel = load ptr, ptr %call
  %offsets = getelementptr i64, ptr %call, i64 3
  call void %kernel(ptr %memory, ptr %frame, ptr %offsets)
  %previous_count = atomicrmw add ptr %finished_ptr, i64 1 acq_rel
  br label %partition_end
partition_end:
  %next_iteration = add i64 %iteration, 1
  %is_done = icmp eq i64 %next_iteration, %partition_count
  br i1 %is_done, label %done, label %next_partition
done:
  ret void
}}"""


def _emit_worker_loop(target: Target) -> str:
    """Return `@run_worker`, which returns the last job word on shutdown or at the spin limit."""
    pause = "@llvm.x86.sse2.pause(" if target.is_x86 else "@llvm.aarch64.hint(i32"
    return f"""
declare void {pause})
define i64 @run_worker(ptr %memory, ptr %frame, i64 %start) #0 {{
entry:
  %mode = call i32 @flush_to_zero()
  %queue_ptr = getelementptr ptr, ptr %frame, i64 {WORK_QUEUE}
  %queue = load ptr, ptr %queue_ptr
  br label %poll
poll:
  %last_job = phi i64 [0, %entry], [%job, %work], [%job, %idle]
  %spins = phi i64 [0, %entry], [0, %work], [%next_spins, %idle]
  %job = load atomic i64, ptr %queue acquire, align 8
  %is_new = icmp sgt i64 %job, %last_job
  br i1 %is_new, label %work, label %idle
work:
  call void @run_partitions(ptr %memory, ptr %frame, i64 %job, i64 %start)
  br label %poll
idle:
  call void {pause}{"" if target.is_x86 else " 1"})
  %next_spins = add i64 %spins, 1
  %is_spin_limit = icmp eq i64 %next_spins, {_MAX_SPINS}
  %is_shutdown = icmp slt i64 %job, 0
  %should_return = or i1 %is_spin_limit, %is_shutdown
  br i1 %should_return, label %done, label %poll
done:
  call void @set_mode(i32 %mode)
  ret i64 %job
}}"""


def _emit_flush_to_zero(target: Target) -> str:
    """Return `@flush_to_zero`, which returns the previous floating-point mode for `@set_mode`.

    It makes the calling thread flush subnormal results to zero, because many x86 processors are a
    hundred times slower on them. On other architectures both functions do nothing.
    """
    if not target.is_x86:
        return """
define internal i32 @flush_to_zero() #0 { ret i32 0 }
define internal void @set_mode(i32 %mode) #0 { ret void }"""
    return f"""
declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)
define internal i32 @flush_to_zero() #0 {{
  %word = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %word)
  %mode = load i32, ptr %word
  %flushing = or i32 %mode, {1 << 15}
  call void @set_mode(i32 %flushing)
  ret i32 %mode
}}
define internal void @set_mode(i32 %mode) #0 {{
  %word = alloca i32
  store i32 %mode, ptr %word
  call void @llvm.x86.sse.ldmxcsr(ptr %word)
  ret void
}}"""
