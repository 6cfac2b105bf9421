"""Linear layers through oneDNN, on the CPUs where torch's usual library for them is slow."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

# oneDNN compiles and keeps a kernel for each shape. With every number of lines, those came to 750 MB.
_LINES_STEP = 32


def fastest_linear_layers(network: Any) -> AbstractContextManager[object]:
    """For passes through the network in this thread. The arithmetic is float32 either way.

    torch multiplies float32 matrices with MKL, which on AMD's CPUs with AVX-512 runs at half of oneDNN's speed.
    """
    suits = network.device.type == "cpu" and network.dtype == torch.float32 and _is_amd_with_avx512()
    return OneDnnLinear() if suits and torch.backends.mkldnn.enabled else nullcontext()


class OneDnnLinear(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is linear and not kwargs and all(tensor is None or _is_plain(tensor) for tensor in args):
            values, weight, *bias = args
            if values.dim() > 1 and weight.dim() == 2:
                return _onednn_linear(values, weight, *bias)
        return func(*args, **kwargs or {})


def _onednn_linear(values: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    lines = values.flatten(end_dim=-2)
    count = len(lines)
    if spare := -count % _LINES_STEP:
        lines = torch.cat([lines, lines.new_zeros(spare, lines.shape[1])])
    return linear(lines.to_mkldnn(), weight, bias).to_dense()[:count].view(*values.shape[:-1], -1)


def _is_plain(tensor: torch.Tensor) -> bool:
    """Quantised weights are subclasses, with a `linear` of their own."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and (tensor.dtype, tensor.layout) == (torch.float32, torch.strided)
        and tensor.is_cpu
        and tensor.is_contiguous()
        and tensor.numel() > 0
    )


@functools.cache
def _is_amd_with_avx512() -> bool:
    if torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512":
        with suppress(OSError), Path("/proc/cpuinfo").open() as info:
            return "AuthenticAMD" in info.read(4096)
    return False
