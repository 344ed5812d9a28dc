"""`cupy.cuda`."""

from tests.emulator.fake_cupy import memory, runtime
from tests.emulator.fake_cupy.memory import MemoryPointer, UnownedMemory, alloc, alloc_pinned_memory
from tests.emulator.fake_cupy.streams import Device, Event, ExternalStream, Stream, get_current_stream

__all__ = [
    "Device",
    "Event",
    "ExternalStream",
    "MemoryPointer",
    "Stream",
    "UnownedMemory",
    "alloc",
    "alloc_pinned_memory",
    "get_current_stream",
    "memory",
    "runtime",
]
