"""The Python side of runtime/: memory, kernel libraries and launches."""

import ctypes
import functools
from ctypes import POINTER, c_bool, c_char_p, c_int, c_size_t, c_uint, c_ulonglong, c_void_p
from pathlib import Path

from tests.emulator import toolchain

FORWARD, REVERSE, SHUFFLED = range(3)  # orders of threads and blocks; any larger number is another shuffle
ALL_ORDERS = (FORWARD, REVERSE, SHUFFLED)
PINNED = -1  # in place of a device: host memory that every device reaches


class KernelError(RuntimeError):
    """A launch that a GPU would refuse, or a kernel that did something wrong."""


class Entry(ctypes.Structure):
    _fields_ = (("run", c_void_p), ("max_threads", c_uint))


class _Module(ctypes.Structure):
    _fields_ = (("handle", c_void_p), ("start", c_void_p), ("bytes", c_size_t), ("static_shared_bytes", c_uint))


class _Launch(ctypes.Structure):
    _fields_ = (
        ("module", POINTER(_Module)),
        ("entry", POINTER(Entry)),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("dynamic_shared_bytes", c_uint),
        ("device", c_int),
        ("host_is_reachable", c_bool),
        ("first_block", c_ulonglong),
        ("argument_count", c_uint),
        ("argument_bytes", POINTER(c_uint)),
        ("arguments", c_char_p),
        ("order_count", c_uint),
        ("orders", POINTER(c_uint)),
        ("seconds", c_uint),
    )


@functools.cache
def runtime():
    """The runtime library. Its calls hold the GIL, which is all that keeps two threads out of it."""
    library = ctypes.PyDLL(str(toolchain.runtime_path()), ctypes.RTLD_GLOBAL)
    for function, result, parameters in (
        (library.emu_allocate, c_void_p, (c_size_t, c_int)),
        (library.emu_free, None, (c_void_p, c_size_t)),
        (library.emu_describe, POINTER(_Module), (c_void_p,)),
        (library.emu_launch, c_char_p, (POINTER(_Launch),)),
    ):
        function.restype = result
        function.argtypes = parameters
    return library


class Pages:
    """Poisoned, guarded memory, of which `numpy.asarray` gives the bytes."""

    def __init__(self, size, device):
        self.size = size
        self._free = runtime().emu_free
        self.address = runtime().emu_allocate(size, device)
        if not self.address:
            raise MemoryError(f"the host cannot map {size} bytes")
        self.__array_interface__ = {"version": 3, "data": (self.address, False), "shape": (size,), "typestr": "u1"}

    def __del__(self):
        if self.address:
            self._free(self.address, self.size)


class Library:
    """A built specialisation of a kernel file."""

    def __init__(self, path):
        describe = runtime().emu_describe  # loads the runtime, whose symbols the library needs
        self.path = path
        self.source = Path(path).name.rpartition("-")[0] + ".cu"
        self._library = ctypes.CDLL(path)
        self._module = describe(self._library._handle)
        # Only the whole file's is known. Charging it to each of several kernels would refuse legal launches.
        is_alone = c_int.in_dll(self._library, "emu_kernel_count").value == 1
        self.static_shared_bytes = self._module.contents.static_shared_bytes if is_alone else 0

    def entry(self, name):
        try:
            return Entry.in_dll(self._library, f"emu_entry_{name}")
        except ValueError:
            raise KernelError(f'{self.source} has no extern "C" kernel named {name}') from None

    def launch(self, name, grid, block, arguments, orders, **fields):
        """Runs a kernel once in each order, on the bytes of each argument. `fields` are the rest of `_Launch`."""
        request = _Launch(
            module=self._module,
            entry=ctypes.pointer(self.entry(name)),
            grid=grid,
            block=block,
            argument_count=len(arguments),
            argument_bytes=(c_uint * len(arguments))(*map(len, arguments)),
            arguments=b"".join(arguments),
            order_count=len(orders),
            orders=(c_uint * len(orders))(*orders),
            **fields,
        )
        if failure := runtime().emu_launch(request):
            reason, _, offsets = failure.decode().partition("\n")
            lines = toolchain.source_lines(self.path, offsets.split())
            raise KernelError(f"{name}: {reason}" + "".join(f"\n  at {line}" for line in lines))


load = functools.cache(Library)
