"""The native entry, as LLVM IR: the fast path from a Python call to a kernel's core.

One copy serves every kernel, driven by that kernel's tables. It accepts only arguments that need no copy, and never
reports an error itself: in any doubtful case it falls back to Python before anything has been written.
`backends/runtime/binding.py` defines which arguments are valid.
"""

from __future__ import annotations

import ctypes
import math

from cinnpy.backends.llvm.entry.builder import WORD, FunctionBuilder, ModuleBuilder, StructRef, Variable, Word
from cinnpy.backends.llvm.entry.tables import Action, ArrayParam, CallForm, Kind, Place, ScalarParam, SizeStep, words
from cinnpy.backends.llvm.runtime import pool
from cinnpy.backends.runtime import dlpack
from cinnpy.backends.runtime.arrays import ALIGNED_FROM, ALIGNMENT
from cinnpy.ir.expr.index import SIZE_LIMIT

# The status of an item of `map` whose arguments Python has to bind. No core returns it.
UNBOUND = -2

_HEADER = ("header", ctypes.c_char * (object.__basicsize__ - WORD))
_WRITEABLE, _C_ARRAY = 0x400, 0x501  # NumPy's flags
_SWAPPED = ord(">")  # both architectures are little-endian


class Host(ctypes.Structure):
    """The addresses of Python objects and of library functions. PyTorch's are 0 until one of its tensors is seen."""

    _fields_ = words(
        "int float true false ndarray byte_descr new_array set_base"
        " tensor parameter read_tensor is_neg requires_grad is_grad_enabled"
    )


class CallPlan(ctypes.Structure):
    """What the native entry needs to call one kernel.

    `fallback(kernel, status)` returns the function that takes over a call: one that failed with `status`, or, if that
    is 0, one that the entry declined to start.
    """

    _fields_ = words("with_outputs without_outputs core check runtime fallback")


class _Batch(ctypes.Structure):
    _fields_ = words("plan form frames")


class _Object(ctypes.Structure):
    _fields_ = (_HEADER, *words("type value"))


class _NumpyArray(ctypes.Structure):
    _fields_ = (
        _HEADER,
        *words("type data"),
        ("ndim", ctypes.c_int),
        *words("shape strides base descr"),
        ("flags", ctypes.c_int),
    )


class _NumpyDescr(ctypes.Structure):
    _fields_ = (
        _HEADER,
        *words("type scalar_type"),
        *[(name, ctypes.c_char) for name in ("kind", "letter", "byte_order", "unused")],
        ("type_number", ctypes.c_int),
    )


def entry_ir(plan_offset: int) -> str:
    """`plan_offset` is the byte offset at which a kernel object holds the address of its `CallPlan`."""

    def cinnpy_call(f: FunctionBuilder, kernel: Word, args: Word, count_and_flag: Word, keywords: Word) -> Word:
        plan = StructRef(CallPlan, (kernel + plan_offset).load())
        return _call(f, kernel, plan, args, count_and_flag & (1 << 63) - 1, keywords)

    module = ModuleBuilder()
    for function in (prepare, new_array, results, cinnpy_call, cinnpy_prepare_all, run_items, cinnpy_run_all):
        module.define(function)
    return str(module)


def _call(f: FunctionBuilder, kernel: Word, plan: StructRef, args: Word, count: Word, keywords: Word) -> Word:
    """The body of a kernel object's vectorcall function."""
    has_all = count == StructRef(CallForm, plan.with_outputs).count
    form = StructRef(CallForm, has_all.choose(plan.with_outputs, plan.without_outputs))
    status = Variable(f, 0)
    with f.when((count == form.count) & (keywords == 0)):
        frame = f.scratch(form.frame_size)
        f.call("memcpy", frame, form.template, form.frame_size * WORD)
        with f.when(f.call("prepare", form.address, args, frame)):
            result = f.call("results", form.address, args, frame)
            with f.when(result):
                thread = f.call("PyEval_SaveThread")
                status.value = f.call(plan.core, frame, plan.runtime, returns="i32")
                f.call("PyEval_RestoreThread", thread, returns="void")
                f.ret_if(status.value == 0, result)
                _decref(f, result)
    f.call("PyErr_Clear", returns="void")
    report = f.scratch(2)
    report[0], report[1] = kernel, f.call("PyLong_FromLongLong", status.value)
    f.ret_if(report[1] == 0)
    handler = f.call("PyObject_Vectorcall", plan.fallback, report, 2, 0)
    _decref(f, report[1])
    f.ret_if(handler == 0)
    outcome = f.call("PyObject_Vectorcall", handler, args, count, keywords)
    _decref(f, handler)
    return outcome


def cinnpy_prepare_all(f: FunctionBuilder, plan: Word, table: Word, args: Word, frames: Word, outcomes: Word) -> int:
    """Fills in a frame and the list `outcomes` for each item of a `map`, or sets its status to UNBOUND."""
    form = StructRef(CallForm, table)
    with f.loop(0, f.call("PyList_Size", outcomes)) as item:
        own_args, frame = args + item * form.count * WORD, frames + item * form.frame_size * WORD
        f.call("memcpy", frame, form.template, form.frame_size * WORD)
        frame[form.status] = UNBOUND
        with (
            f.when(f.call("prepare", table, own_args, frame)),
            f.when(f.call(StructRef(CallPlan, plan).check, frame, returns="i32") == 0),
        ):
            result = f.call("results", table, own_args, frame)
            with f.when(result):
                f.call("PyList_SetItem", outcomes, item, result, returns="i32")
                frame[form.status] = 0
        with f.when(frame[form.status]):
            f.call("PyErr_Clear", returns="void")
    return 0


def cinnpy_run_all(f: FunctionBuilder, plan: Word, form: Word, frames: Word, count: Word) -> Word:
    """Runs the core on each frame, in one parallel loop, and leaves its status there."""
    batch, runtime = f.scratch(3), StructRef(CallPlan, plan).runtime
    batch[0], batch[1], batch[2] = plan, form, frames
    return f.call(runtime[pool.PARALLEL_FOR], runtime, f.address_of("run_items"), batch, count, returns="i32")


def run_items(f: FunctionBuilder, closure: Word, cursor: Word) -> int:
    batch = StructRef(_Batch, closure)
    plan, form = StructRef(CallPlan, batch.plan), StructRef(CallForm, batch.form)
    with f.forever():
        with f.loop(cursor[0], cursor[1]) as item:
            frame = batch.frames + item * form.frame_size * WORD
            frame[form.status] = f.call(plan.core, frame, plan.runtime, returns="i32")
        f.ret_if(f.call(plan.runtime[pool.CLAIM], cursor, returns="i32") == 0)
    return 0


def prepare(f: FunctionBuilder, table: Word, args: Word, frame: Word) -> int:
    """Reads the arguments into the frame. Returns 0 to fall back to Python, possibly with a Python error set."""
    form = StructRef(CallForm, table)
    host = StructRef(Host, form.host)
    with f.each(ScalarParam, form.scalars, form.scalars_end) as param:
        _read_scalar(f, host, param, StructRef(_Object, args[param.position]), frame + param.slot * WORD)
    with f.each(ArrayParam, form.arrays, form.arrays_end) as param:
        _read_array(f, host, param, args[param.position], frame)
    with f.each(SizeStep, form.steps, form.steps_end) as step:
        _run_size_step(f, step, frame)
    with f.each(ArrayParam, form.outputs, form.outputs_end) as output, f.when(output.position >= 0):
        _check_overlaps(f, form, output, frame)
    return 1


def _read_scalar(f: FunctionBuilder, host: StructRef, param: StructRef, value: StructRef, slot: Word) -> None:
    kind, value_type, is_done = param.kind, value.type, Variable(f, 0)
    is_real = kind >= Kind.FLOAT32
    with f.when(value_type == param.numpy_type):
        # Steps read whole words, so a narrow integer is sign-extended.
        f.call("memcpy", slot, value.address + _Object.value.offset, param.itemsize)
        spare_bits = (param.low < 0).choose(param.itemsize * -8 + 64, 0)
        slot[0] = slot[0] << spare_bits >> spare_bits
        is_done.value = 1
    with f.when((kind == Kind.BOOL) & ((value.address == host.true) | (value.address == host.false))):
        slot[0], is_done.value = value.address == host.true, 1
    with f.when((value_type == host.int) & (kind >= Kind.INTEGER)):
        overflow = f.scratch(1)
        number = f.call("PyLong_AsLongLongAndOverflow", value.address, overflow)
        f.ret_if((overflow.load(4) != 0) | (number < param.low) | (number > param.high))
        slot[0], is_done.value = number, kind == Kind.INTEGER
    with f.when(is_real & ((value_type == host.float) | (value_type == host.int))):
        real = f.call("PyFloat_AsDouble", value.address, returns="double")
        slot[0], is_done.value = f.compute(f"bitcast double {real} to i64"), 1
        with f.when(kind == Kind.FLOAT32):
            single = f.compute(f"fptrunc double {real} to float")
            slot[0] = f.widen(f"bitcast float {single} to i32", "i32")
            infinity = ctypes.c_uint64.from_buffer(ctypes.c_double(math.inf)).value
            was_infinite = (f.compute(f"bitcast double {real} to i64") & (1 << 63) - 1) == infinity
            f.ret_if(((slot[0] & 0x7FFFFFFF) == 0x7F800000) & (was_infinite == 0))
    f.ret_if(is_done.value == 0)


def _read_array(f: FunctionBuilder, host: StructRef, param: StructRef, value: Word, frame: Word) -> None:
    data, shape, strides, stride_shift = (Variable(f, 0) for _ in range(4))
    value_type = StructRef(_Object, value).type
    with f.when(value_type == host.ndarray):
        array = StructRef(_NumpyArray, value)
        descr = StructRef(_NumpyDescr, array.descr)
        f.ret_if((descr.type_number != param.type_number) | (descr.byte_order == _SWAPPED))
        f.ret_if((array.ndim != param.rank) | (param.is_output & ((array.flags & _WRITEABLE) == 0)))
        data.value, shape.value, strides.value = array.data, array.shape, array.strides
    with f.when(value_type != host.ndarray):
        f.ret_if((value_type != host.tensor) & (value_type != host.parameter))
        tensor = _read_tensor(f, host, param, value)
        data.value, shape.value, strides.value = tensor.data + tensor.byte_offset, tensor.shape, tensor.strides
        stride_shift.value = param.shift

    place, shift, is_strided = frame + param.place * WORD, param.shift, param.strides >= 0
    itemsize = f.constant(1) << shift
    low, high, dense_stride = Variable(f, data.value), Variable(f, data.value + itemsize), Variable(f, itemsize)
    is_dense, address_bits = Variable(f, 1), Variable(f, data.value * param.needs_alignment)
    with f.loop(0, param.rank) as count:
        axis = param.rank - count - 1
        extent = shape.value[axis]
        f.ret_if(extent.is_outside(SIZE_LIMIT))
        place[axis + Place.EXTENTS] = extent
        with f.when(extent > 1):
            stride = strides.value[axis] << stride_shift.value
            is_dense.value &= stride == dense_stride.value
            address_bits.value |= stride
            axis_span = stride * (extent - 1)
            low.value += (axis_span < 0).choose(axis_span, 0)
            high.value += (axis_span < 0).choose(0, axis_span)
            with f.when(is_strided):
                frame[param.strides + axis] = stride >> shift
        dense_stride.value *= extent
    frame[param.slot] = data.value
    with f.when(dense_stride.value):
        needs_dense = (is_strided == 0) | param.is_output
        f.ret_if((address_bits.value & itemsize - 1) | (data.value == 0) | (needs_dense > is_dense.value))
        place[Place.LOW], place[Place.HIGH], place[Place.IS_DENSE] = low.value, high.value, is_dense.value


def _read_tensor(f: FunctionBuilder, host: StructRef, param: StructRef, value: Word) -> StructRef:
    """Reads a PyTorch tensor through DLPack's C interface, which makes no capsule."""

    def is_true(result: Word) -> Word:
        f.ret_if(result == 0)
        _decref(f, result)
        return result != host.false

    receiver = f.scratch(1)
    receiver[0] = value
    f.ret_if(is_true(f.call("PyObject_Vectorcall", host.is_neg, receiver, 1, 0)))
    with f.when(param.is_output), f.when(is_true(f.call("PyObject_GetAttr", value, host.requires_grad))):
        f.ret_if(is_true(f.call("PyObject_Vectorcall", host.is_grad_enabled, 0, 0, 0)))
    tensor = StructRef(dlpack.DLTensor, f.scratch(ctypes.sizeof(dlpack.DLTensor) // WORD))
    f.ret_if(f.call(host.read_tensor, value, tensor.address, returns="i32"))
    element_type = (tensor.address + dlpack.DLTensor.code.offset).load(4)
    f.ret_if((tensor.device_type != dlpack.CPU) | (element_type != param.dlpack_type) | (tensor.ndim != param.rank))
    f.ret_if((tensor.strides == 0) & (param.rank > 0))
    return tensor


def _run_size_step(f: FunctionBuilder, step: StructRef, frame: Word) -> None:
    action, a, b, result = step.action, frame[step.a], frame[step.b], frame + step.result * WORD
    f.ret_if(((action == Action.EQUAL) & (a != b)) | ((action == Action.SIZE) & a.is_outside(b)))
    result[0] = a
    with f.when(action > Action.SIZE):
        for kind, name in ((Action.ADD, "sadd"), (Action.MULTIPLY, "smul")):
            with f.when(action == kind):
                result[0], overflowed = a.checked(name, b)
                f.ret_if(overflowed)
        with f.when(action == Action.DIVIDE):
            f.ret_if(b <= 0)
            quotient = a.trunc_div(b)
            result[0] = quotient - (quotient * b > a)
        with f.when(((action == Action.MIN) & (b < a)) | ((action == Action.MAX) & (b > a))):
            result[0] = b


def _check_overlaps(f: FunctionBuilder, form: StructRef, output: StructRef, frame: Word) -> None:
    written = frame + output.place * WORD
    with f.each(ArrayParam, form.arrays, form.arrays_end) as other:
        place = frame + other.place * WORD
        overlaps = (place[Place.LOW] < written[Place.HIGH]) & (written[Place.LOW] < place[Place.HIGH])
        with f.when(overlaps & (place != written)):
            f.ret_if((output.aliases + other.position).load(1) == 0)
            with f.loop(0, output.rank + Place.EXTENTS) as word:
                f.ret_if(place[word] != written[word])


def results(f: FunctionBuilder, table: Word, args: Word, frame: Word) -> Word:
    """Builds the call's return value, allocating the outputs that were not passed. Returns 0 if out of memory."""
    form = StructRef(CallForm, table)
    count, index = (form.outputs_end - form.outputs).trunc_div(ctypes.sizeof(ArrayParam)), Variable(f, 0)
    outputs = Variable(f, 0)
    with f.when(count != 1):
        outputs.value = f.call("PyTuple_New", count)
        f.ret_if(outputs.value == 0)
    with f.each(ArrayParam, form.outputs, form.outputs_end) as param:
        output = Variable(f, 0)
        with f.when(param.position >= 0):
            output.value = args[param.position]
            f.call("Py_IncRef", output.value, returns="void")
        with f.when(param.position < 0):
            output.value = f.call("new_array", form.host, param.address, frame + (param.place + Place.EXTENTS) * WORD)
            with f.when(output.value == 0):
                _decref(f, outputs.value)
                f.ret(0)
            frame[param.slot] = StructRef(_NumpyArray, output.value).data
        f.ret_if(count == 1, output.value)
        f.call("PyTuple_SetItem", outputs.value, index.value, output.value, returns="i32")
        index.value += 1
    return outputs.value


def new_array(f: FunctionBuilder, host_address: Word, param_address: Word, shape: Word) -> Word:
    """The native equivalent of `arrays.allocate`."""
    host, param = StructRef(Host, host_address), StructRef(ArrayParam, param_address)

    def make(descr: Word, rank: Word | int, extents: Word, data: Word | int = 0, flags: int = 0) -> Word:
        f.call("Py_IncRef", descr, returns="void")  # NumPy steals this reference
        return f.call(host.new_array, host.ndarray, descr, rank, extents, 0, data, flags, 0)

    size = Variable(f, f.constant(1) << param.shift)
    with f.loop(0, param.rank) as axis:
        size.value, overflowed = size.value.checked("smul", shape[axis])
        f.ret_if(overflowed)
    with f.when(size.value < ALIGNED_FROM):
        f.ret(make(param.descr, param.rank, shape))
    padded = f.scratch(1)
    padded[0] = size.value + ALIGNMENT
    memory = make(host.byte_descr, 1, padded)
    f.ret_if(memory == 0)
    array = make(
        param.descr, param.rank, shape, StructRef(_NumpyArray, memory).data + (ALIGNMENT - 1) & -ALIGNMENT, _C_ARRAY
    )
    with f.when(array == 0):
        _decref(f, memory)
        f.ret(0)
    with f.when(f.call(host.set_base, array, memory, returns="i32")):
        _decref(f, array)
        f.ret(0)
    return array


def _decref(f: FunctionBuilder, reference: Word) -> None:
    """Releases a Python reference, unless it is null."""
    f.call("Py_DecRef", reference, returns="void")
