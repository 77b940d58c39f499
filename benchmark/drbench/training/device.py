"""A device and the number type that mixed precision uses on it."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Compute:
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def on(cls, device: str, precision: str = "mixed") -> "Compute":
        target = torch.device(device)
        return cls(target, _mixed_dtype(target) if precision == "mixed" else torch.float32)

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def device_name(self) -> str:
        if self.is_gpu:
            return torch.cuda.get_device_name(self.device)
        threads = torch.get_num_threads()
        return "CPU, 1 thread" if threads == 1 else f"CPU, {threads} threads"

    def autocast(self, enabled: bool = True) -> torch.autocast:
        enabled = enabled and self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if enabled else None, enabled)


def _mixed_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    # Without these instructions bfloat16 is emulated, and slower than float32.
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
