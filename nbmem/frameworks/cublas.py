"""cuBLAS's workspaces in PyTorch. A small one, carved from a large cached block, pins all of it."""

import gc
import sys
from typing import Any

from nbmem.frameworks import Release


def workspace_releases() -> list[Release]:
    """Returns releases for cuBLAS workspaces; none if a captured CUDA graph may use them."""
    torch: Any = sys.modules.get("torch")
    if (
        not hasattr(getattr(torch, "cuda", None), "is_initialized")
        or not torch.cuda.is_initialized()
    ):
        return []
    clear = getattr(torch._C, "_cuda_clearCublasWorkspaces", None)
    return [("cuBLAS workspaces", clear)] if clear and not _may_have_graphs(torch) else []


def _may_have_graphs(torch: Any) -> bool:
    try:
        segments = torch.cuda.memory_snapshot()
    except RuntimeError:  # cudaMallocAsync and pluggable allocators do not tell
        return True
    if any(tuple(segment.get("segment_pool_id", (0, 0))) != (0, 0) for segment in segments):
        return True
    # A graph that allocated nothing while it was captured has no pool.
    graph = torch.cuda.CUDAGraph
    referrers = gc.get_referrers(graph, *graph.__subclasses__())
    return any(issubclass(type(referrer), graph) for referrer in referrers)
