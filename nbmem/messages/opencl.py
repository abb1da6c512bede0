"""OpenCL's codes. PyOpenCL prints them without `CL_`."""

from nbmem.messages.signs import Sign

READERS = (
    Sign("gpu_oom", "opencl", "MEM_OBJECT_ALLOCATION_FAILURE", "(Device {device:n})"),
    Sign("gpu_oom", "opencl", "<CL_|failed: >OUT_OF_RESOURCES", "(Device {device:n})"),
    Sign("host_oom", "opencl", "<CL_|failed: >OUT_OF_HOST_MEMORY", topic="commit"),
)
