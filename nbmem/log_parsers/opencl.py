"""OpenCL's codes. PyOpenCL prints them without `CL_`."""

from dataclasses import replace

from nbmem.log_parsers.signs import Scene, Sign
from nbmem.model.machine import Machine
from nbmem.model.message import Message


def _has_started(message: Message, scene: Scene) -> Message:
    return replace(message, machine=Machine(has_opencl=True))


PARSERS = (
    Sign("gpu_oom", "opencl", "MEM_OBJECT_ALLOCATION_FAILURE", "(Device {device:n})"),
    Sign("none", "opencl", "<CL_|failed: >OUT_OF_RESOURCES", topic="many-meanings"),
    Sign(
        "host_oom",
        "opencl",
        "<CL_|failed: >OUT_OF_HOST_MEMORY",
        topic="commit",
        refine=_has_started,
    ),
)
