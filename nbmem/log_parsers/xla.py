"""XLA, on GPUs and TPUs, under JAX or another front end."""

from dataclasses import replace
from functools import partial

from nbmem.log_parsers.signs import Scene, Sign, Weight
from nbmem.model.message import Message


def _front_end(message: Message, scene: Scene) -> Message:
    if scene.mentions("jax"):
        return replace(message, origin="jax")
    if scene.mentions("badstatusoraccess"):
        return replace(message, origin="pytorch")
    # XLA's own "RESOURCE_EXHAUSTED: Error allocating" has the letters of TensorFlow's class.
    is_xlas = scene.mentions("exhaustederrorallocating", "exhaustederrorloading")
    if scene.mentions("tensorflow" if is_xlas else "resourceexhaustederror"):
        return replace(message, origin="tensorflow")
    return replace(message, origin="xla") if scene.mentions("torchxla", "jobtpuworker") else message


_on_device = partial(Sign, "gpu_oom", "jax", refine=_front_end)

PARSERS = (
    _on_device(
        "Out of memory while trying to allocate {requested}",
        "total allocation: {program}",
        "with allocator GPU_{device:n}_bfc",
        "on device {device:n}",
    ),
    _on_device(
        "Failed to allocate request for {rounded} ({requested}) on device ordinal {device:n}"
    ),
    _on_device(
        "Ran out of memory in memory space hbm",
        "Used {requested} of {capacity}",
        topic="compiled-program",
        backend="tpu",
    ),
    _on_device(
        "Ran out of memory in memory space <vmem|smem>",
        "Used {requested} of {capacity}",
        "Scoped allocation with size {requested} and limit {capacity}",
        topic="on-chip",
        backend="tpu",
    ),
    _on_device(
        "Allocation (size={requested:n}) would exceed memory (size={capacity:n})", backend="tpu"
    ),
    Sign(
        "gpu_oom",
        "xla",
        "Attempting to <reserve|allocate> {requested} ... That was not possible",
        "There are {free} free",
        backend="tpu",
        refine=_front_end,
    ),
    # The CPU backend. CuPy's wording differs only in what follows.
    Sign(
        "host_oom",
        "jax",
        "RESOURCE_EXHAUSTED: Out of memory allocating {requested}",
        refine=_front_end,
    ),
    _on_device("EXHAUSTED: <Out of memory|Error allocating device buffer>", weight=Weight.DRIVER),
    Sign("none", "xla", "Can't reduce memory use below", topic="only-a-warning"),
)
