"""What `torch.compile` should evaluate rather than trace. Importing this loads the compiler and Triton."""

import torch

from fundusfast.ops import support


@torch.compiler.assume_constant_result
def why_not(family: support.Family, device: torch.device, dtype: torch.dtype, rank: int, demanded: bool) -> str | None:
    return support.why_not(family, device, dtype, rank, demanded)


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Traced by torch 2.11, this would be true under `torch.compile` too."""
    return torch.compiler.is_exporting()
