"""The device that the model runs on, and its memory."""

import ctypes
import gc
import os
from contextlib import suppress
from pathlib import Path

import torch

from rowmill.errors import BadJob

_CGROUPS = (
    ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory.stat", "anon"),
    ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "/sys/fs/cgroup/memory/memory.stat", "total_rss"),
)


def pick_device(name: str) -> torch.device:
    if name == "auto":
        name = _best_device()
    device = torch.device(name)
    count = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}[device.type]
    if (device.index or 0) >= count:
        raise BadJob(
            f"engine_options.device is {name}, but torch {torch.__version__} sees {count or 'no'} {device.type} "
            f"device{'' if count == 1 else 's'}. Remove the option, or install a torch that was built for the device."
        )
    return device


def free_memory(device: torch.device) -> int:
    """Bytes that a batch could take."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(device.index))
        return max(0, min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device))
    if device.type == "mps":
        return max(0, torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    free = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2
    with suppress(OSError, KeyError):
        free = _counters("/proc/meminfo")["MemAvailable:"] * 1024
    # In a container, /proc describes the host.
    for limit, counters, used in _CGROUPS:
        with suppress(OSError, ValueError, KeyError):
            free = min(free, int(Path(limit).read_text()) - _counters(counters)[used])
    return max(0, free)


def is_out_of_memory(error: BaseException) -> bool:
    # Only CUDA's allocator has an exception of its own.
    signs = ("out of memory", "can't allocate memory", "not enough memory", "invalid buffer size", "alloc_failed")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in signs)
    )


def is_device_fault(error: BaseException) -> bool:
    """After one of these, every later call on the device fails too."""
    return isinstance(error, torch.AcceleratorError) or "CUDA error" in str(error)


def empty_cache(device: torch.device) -> None:
    if device.type != "cpu":
        gc.collect()
        getattr(torch, device.type).empty_cache()


def trim_heap() -> None:
    """glibc keeps most of a freed model for later allocations, unless it is told to hand the memory back."""
    with suppress(AttributeError):  # Other C libraries lack the function.
        ctypes.CDLL(None).malloc_trim(0)


def _best_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def _counters(path: str) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, Path(path).read_text().splitlines())}
