"""Let fake tensors be on "cuda" in a build of torch that has no CUDA.

torch's C++ asks a *device guard* for the current device and stream, and aborts the process if the
device has none. It has one that does nothing, for fake tensors. But it installs that only in place
of a guard that counts no devices, as a build with CUDA has on a machine without a GPU.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_GUARDS = "_ZN3c104impl26device_guard_impl_registryE"  # c10::impl::device_guard_impl_registry
_CUDA, _META = 1, 14  # Their numbers in c10::DeviceType.

# A C++ object whose every virtual method returns 0. It is asked only for its count of devices.
_return_zero = ctypes.CFUNCTYPE(ctypes.c_long)(lambda: 0)
_methods = (ctypes.c_void_p * 64)(*[ctypes.cast(_return_zero, ctypes.c_void_p)] * 64)
_counts_no_devices = ctypes.pointer(_methods)


@contextmanager
def without_a_driver() -> Iterator[None]:
    """The idle guard must not stay: autograd would start threads for it, and then refuse to work
    in a forked child. Fake tensors outlive this, so the guard of meta tensors takes its place."""
    guards = (ctypes.c_void_p * (_META + 1)).in_dll(ctypes.CDLL(torch._C.__file__), _GUARDS)
    before = guards[_CUDA] or guards[_META]
    if before == guards[_META]:
        guards[_CUDA] = ctypes.addressof(_counts_no_devices)
    try:
        torch._C._ensureCUDADeviceGuardSet()
        yield
    finally:
        guards[_CUDA] = before
