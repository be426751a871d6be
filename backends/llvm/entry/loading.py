"""Loads the native entry, and hooks kernel objects up to it."""

from __future__ import annotations

import ctypes
import sys
from typing import Any, TypeVar

import numpy as np

from cinnpy.backends import cache
from cinnpy.backends.kernel import Kernel
from cinnpy.backends.llvm.entry.code import CallPlan, Host, entry_ir
from cinnpy.backends.llvm.machine import LLVM_LOCK, Machine
from cinnpy.backends.llvm.runtime import loader
from cinnpy.backends.runtime import dlpack
from cinnpy.ir.errors import BackendError
from cinnpy.ir.support.locks import critical_section

_Kernel = TypeVar("_Kernel", bound=Kernel)

# From Python's stable ABI.
_HAVE_VECTORCALL, _MEMBERS_SLOT, _SSIZE_MEMBER, _READ_ONLY = 1 << 11, 72, 19, 1
_HOOK_OFFSET = Kernel.__basicsize__
# Positions in NumPy's table of C functions, and the version of its ABI for which they and its structures are known.
_ABI_VERSION, _NEW_FROM_DESCR, _SET_BASE_OBJECT = 0, 94, 282
_NUMPY_ABI = 2

_Address = ctypes.c_void_p


class _Hook(ctypes.Structure):
    """The native fields that follow the Python part of a kernel object."""

    _fields_ = (("vectorcall", _Address), ("plan", _Address))


class _Member(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("type", ctypes.c_int),
        ("offset", ctypes.c_ssize_t),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class _TypeSlot(ctypes.Structure):
    _fields_ = (("number", ctypes.c_int), ("value", _Address))


class _TypeSpec(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("size", ctypes.c_int),
        ("item_size", ctypes.c_int),
        ("flags", ctypes.c_uint),
        ("slots", ctypes.POINTER(_TypeSlot)),
    )


class _ExchangeFunctions(ctypes.Structure):
    """DLPack's C interface to a type of tensor."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        *[(name, _Address) for name in ("previous", "allocate", "export", "adopt", "read")],
    )


class Entry:
    """The native entry's code and the addresses that it needs. A singleton: use `get_entry`."""

    def __init__(self) -> None:
        machine = Machine.host()

        def compile_entry() -> list[bytes]:
            # Optimised code takes six times as long to compile and saves 50 ns a call, so it pays only if cached.
            source = entry_ir(_HOOK_OFFSET + _Hook.plan.offset)
            return [machine.object_code(source, optimize=False, quick=not cache.is_on())]

        (code,) = cache.cached(["entry", *machine.cache_key], compile_entry)
        self._library = library = loader.load(code)
        self._call = library.address("cinnpy_call")
        self.prepare_all = ctypes.PYFUNCTYPE(_Address, *[_Address] * 4, ctypes.py_object)(
            library.address("cinnpy_prepare_all")
        )
        self.run_all = ctypes.CFUNCTYPE(_Address, *[_Address] * 4)(library.address("cinnpy_run_all"))
        self._torch_objects: dict[str, object] = {}

        table = dlpack.capsule_address(sys.modules["numpy._core._multiarray_umath"]._ARRAY_API, None)
        numpy_api = ctypes.cast(table or 0, ctypes.POINTER(_Address))
        if not table or ctypes.PYFUNCTYPE(ctypes.c_uint)(numpy_api[_ABI_VERSION])() >> 24 != _NUMPY_ABI:
            raise BackendError(f"NumPy {np.__version__} has a C interface that this cinnpy does not know. Use NumPy 2.")
        objects = {"int": int, "float": float, "true": True, "false": False, "ndarray": np.ndarray}
        self.host = Host(
            **{name: id(value) for name, value in objects.items()},
            byte_descr=id(np.dtype(np.uint8)),
            new_array=numpy_api[_NEW_FROM_DESCR],
            set_base=numpy_api[_SET_BASE_OBJECT],
        )

    def attach(self, kernel: Kernel, plan: CallPlan) -> None:
        """Makes calls of `kernel`, whose class is `natively_callable`, follow `plan`, which it must keep alive."""
        assert type(kernel).__basicsize__ == _HOOK_OFFSET + ctypes.sizeof(_Hook)
        hook = _Hook.from_address(id(kernel) + _HOOK_OFFSET)
        hook.plan, hook.vectorcall = ctypes.addressof(plan), self._call

    def register_torch(self) -> None:
        """Lets the entry read PyTorch's tensors from now on, if PyTorch is loaded and has DLPack's C interface."""
        torch: Any = sys.modules.get("torch")
        if self.host.tensor or not hasattr(torch, "nn"):
            return
        capsule = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
        address = dlpack.capsule_address(capsule, b"dlpack_exchange_api")
        exchange = _ExchangeFunctions.from_address(address) if address else None
        if exchange is None or exchange.major != dlpack.MAJOR_VERSION or not exchange.read:
            return
        self.host.read_tensor = exchange.read
        # Set the types last: once they are set, a call in another thread may use the other fields.
        self._torch_objects = {
            "is_neg": torch.Tensor.is_neg,
            "requires_grad": sys.intern("requires_grad"),
            "is_grad_enabled": torch.is_grad_enabled,
            "parameter": torch.nn.Parameter,
            "tensor": torch.Tensor,
        }
        for name, value in self._torch_objects.items():
            setattr(self.host, name, id(value))


_entry: Entry | None = None


def get_entry() -> Entry:
    global _entry
    with critical_section(), LLVM_LOCK:
        if _entry is None:
            _entry = Entry()
            # Kernels may be called, and freed, while the interpreter is clearing this module.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(_entry))
    return _entry


def items_address(items: tuple[object, ...]) -> int:
    """The address of a tuple's array of objects."""
    return id(items) + tuple.__basicsize__


def natively_callable(cls: type[_Kernel]) -> type[_Kernel]:
    """A subclass whose instances can be given a C function that Python calls directly, by the vectorcall protocol.

    Going through `__call__` would make a small call 50% slower. `__call__` is still used until `Entry.attach`.
    """
    members = (_Member * 2)(_Member(b"__vectorcalloffset__", _SSIZE_MEMBER, _HOOK_OFFSET, _READ_ONLY))
    slots = (_TypeSlot * 2)(_TypeSlot(_MEMBERS_SLOT, ctypes.addressof(members)))
    name = f"{cls.__module__}.{cls.__name__}".encode()
    spec = _TypeSpec(name, _HOOK_OFFSET + ctypes.sizeof(_Hook), 0, _HAVE_VECTORCALL, slots)
    make = ctypes.PYFUNCTYPE(ctypes.py_object, _Address, ctypes.py_object)(
        ("PyType_FromSpecWithBases", ctypes.pythonapi)
    )
    subclass: type[_Kernel] = make(ctypes.addressof(spec), (cls,))
    subclass.__doc__ = Kernel.__doc__
    return subclass
