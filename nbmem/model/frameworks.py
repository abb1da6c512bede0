"""Each GPU framework, described once.

Its key is the `origin` of its errors, and names its file of counters in `frameworks/` and its file
of buffers in `heap/libraries/`.
"""

from collections.abc import Iterable
from typing import NamedTuple

from nbmem.model.findings import Remedy


class Framework(NamedTuple):
    name: str
    packages: tuple[str, ...]
    """The one that users import comes first."""
    arrays: str
    """Its word for them."""
    marks: tuple[str, ...]
    """Words, in lower case, by which an error of the driver's is put down to it."""
    habit: str | None = None
    """How it takes memory, which decides what its failure means."""
    pool_limit: str | None = None
    """The setting that caps its pool."""
    preallocation: tuple[str, str] | None = None
    """The variable and value that keep it from taking most of the GPU at first use."""
    remedy: Remedy | None = None


FRAMEWORKS = {
    "pytorch": Framework(
        "PyTorch",
        ("torch",),
        "tensors",
        ("torch", "aten/src", "c10::"),
        pool_limit="`per_process_memory_fraction`",
    ),
    "tensorflow": Framework(
        "TensorFlow",
        ("tensorflow",),
        "tensors",
        (
            *("tensorflow", "keras", "streamexecutor", "op_requires"),
            *("create cudnn handle", "create cublas handle"),
        ),
        "TensorFlow reserves nearly all free memory when it starts, so nvidia-smi shows a full "
        "GPU in any case. What was held by others at that moment is lost to it.",
        preallocation=("TF_FORCE_GPU_ALLOW_GROWTH", "true"),
    ),
    "jax": Framework(
        "JAX",
        ("jax", "jaxlib"),
        "arrays",
        ("jaxlib", "jax.", "/jax/", "xlaruntimeerror", "jaxruntimeerror"),
        "JAX reserves 75% of the GPU when it starts and allocates only within that.",
        preallocation=("XLA_PYTHON_CLIENT_PREALLOCATE", "false"),
        remedy=Remedy(
            "If the GPU is yours alone, let JAX have more of it: restart, and run this first.",
            'import os\nos.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.95"',
        ),
    ),
    "cupy": Framework(
        "CuPy",
        ("cupy",),
        "arrays",
        ("cupy", "cudaruntimeerror"),
        "CuPy has already emptied its own pool and tried again.",
        pool_limit="`CUPY_GPU_MEMORY_LIMIT` or the pool's `set_limit`",
    ),
    "rmm": Framework(
        "RMM",
        ("rmm",),
        "buffers",
        ("rmm/", "rmm::", "rmm_", "rmm failure"),
        pool_limit="`maximum_pool_size`; without one, the pool stops at the GPU's size",
        remedy=Remedy("Let cuDF spill to RAM.", 'import cudf\ncudf.set_option("spill", True)'),
    ),
}


def without_preallocation(frameworks: Iterable[Framework]) -> str:
    """The code that makes these take only what they need."""
    settings = (framework.preallocation for framework in frameworks if framework.preallocation)
    return "\n".join(["import os", *(f'os.environ["{key}"] = "{text}"' for key, text in settings)])
