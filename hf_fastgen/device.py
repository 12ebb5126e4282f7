"""Which code path a device takes."""

import torch

# Devices on which reading a tensor's values stalls nothing. Tests empty this to run the accelerators' paths on a CPU.
HOST_TYPES = {"cpu"}


def is_host(device: torch.device) -> bool:
    """Whether shortcuts that depend on a tensor's values are allowed on this device."""
    return device.type in HOST_TYPES
