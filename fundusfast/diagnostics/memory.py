"""The memory that this process holds. It needs no PyTorch."""

import sys

from fundusfast.data.threads import thread_count
from fundusfast.errors import require

CUDA_CONTEXT = 512 * 2**20  # an allowance for what the driver and its libraries hold beside the tensors
SLACK = 1.5  # an allocator holds up to about this much for each byte of live tensors
_DECODER = 48 * 2**20  # a thread that decodes an ultra-wide-field PNG


def resident() -> int:
    """With room for the threads that decode images."""
    import psutil

    return psutil.Process().memory_info().rss + _DECODER * thread_count()


def peak_resident() -> int:
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def require_loaded_within(limit: int, peak_before: int) -> None:
    """Loading briefly holds the weights twice, which no later measurement would show."""
    peak = peak_resident()
    require(peak <= max(limit, peak_before), f"`--max-memory` is {in_words(limit)}, and loading takes {in_words(peak)}")


def in_words(size: float) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"
