"""What loads and serves language models: Transformers, vLLM, SGLang, Ollama and llama.cpp."""

from dataclasses import replace
from functools import partial

from nbmem.log_parsers.signs import Scene, Sign, Weight
from nbmem.log_parsers.wording import to_bytes
from nbmem.model.message import Message


def _free_on_startup(message: Message, scene: Scene) -> Message | None:
    """A healthy start has the same first words. `12.83/79.11 GiB` has one unit for both."""
    if b"onstartupdesired" in scene.after.letters[:80]:
        return None
    free, _, total = scene.words["both"].partition("/")
    sizes = {"free": to_bytes(free.strip("( \n") + "GiB"), "capacity": to_bytes(total + "GiB")}
    known = {name: size for name, size in sizes.items() if size is not None}
    return replace(message, facts=message.facts | known)


def _not_retracted(message: Message, scene: Scene) -> Message | None:
    return None if b"memoryhappened" in scene.after.letters[:40] else message


def _by_its_device(message: Message, scene: Scene) -> Message:
    is_on_host = any(word in scene.words["where"].lower() for word in ("cpu", "host"))
    return replace(message, kind="host_oom") if is_on_host else message


_vllm = partial(Sign, "gpu_oom", "vllm")
_sglang = partial(Sign, "gpu_oom", "sglang")
_llama = partial(Sign, "gpu_oom", "llama.cpp")
_llama_host = partial(Sign, "host_oom", "llama.cpp")
_remark = partial(Sign, "none", topic="only-a-warning")

_TRANSFORMERS = (
    Sign(
        "gpu_oom", "transformers", "modules are dispatched on the CPU or the disk", topic="weights"
    ),
    *(
        Sign("host_oom", "transformers", wording, topic="weights")
        for wording in (
            "trying to offload the whole model to the disk",
            "device_map had weights offloaded to the disk",
            "We need an offload_dir to dispatch this model",
        )
    ),
    Sign("gpu_oom", "accelerate", "No executable batch size found", weight=Weight.DRIVER),
    Sign("gpu_oom", "bitsandbytes", "Error out of memory at line {line:n} in file"),
    _remark("transformers", "are on the meta device <device |>because they were offloaded"),
)

_VLLM = (
    _vllm(
        "Free memory on device <cuda:{device:n} |xpu:{ordinal:n} |>{both:text} GiB) on startup",
        "utilization ({share:word}, {requested})",
        topic="startup-share",
        refine=_free_on_startup,
    ),
    _vllm("out of memory occurred when warming up", weight=Weight.DRIVER),
    _vllm("Failed to load model - not enough GPU memory", topic="weights", weight=Weight.DRIVER),
    _vllm("No available memory for the cache blocks", topic="kv-cache"),
    _vllm(
        "max seq len ({length:n}) is larger than the maximum number of tokens that can be stored",
        "KV cache ({fits:n})",
        topic="kv-cache",
    ),
    _vllm(
        "max seq len ({length:n}), ({requested} KV cache is needed",
        "available KV cache memory ({free})",
        "maximum model length is {fits:n}",
        topic="kv-cache",
    ),
    Sign("host_oom", "vllm", "Too large swap space. {requested} out of the", topic="kv-cache"),
    _remark("vllm", "because there is not enough KV cache space"),
)

_SGLANG = (
    _sglang("Not enough memory. Please try to increase --mem-fraction-static", topic="weights"),
    _sglang("leave no GPU memory for the KV cache", topic="weights"),
    _sglang("<Prefill|Decode> out of memory", topic="tokens", refine=_not_retracted),
    _sglang("Out of memory. Try to lower your batch size", topic="tokens"),
    _sglang("The memory capacity is unbalanced", topic="startup-share"),
    _remark("sglang", "KV cache pool is full. Retract requests"),
    _remark("sglang", "Decode out of memory happened"),
)

_OLLAMA = (
    Sign(
        "host_oom",
        "ollama",
        "model requires more system memory <({requested}) |>than is <currently |>available",
        "is available ({left})",
        topic="weights",
    ),
    Sign("gpu_oom", "ollama", "memory layout cannot be allocated", topic="weights"),
    Sign(
        "oom_kill",
        "ollama",
        "runner process has terminated: signal: killed",
        topic="sigkill",
        weight=Weight.LANGUAGE,
    ),
)

_LLAMA_CPP = (
    _llama("allocating {requested} on device {device:n}: cudaMalloc failed"),
    _llama(
        "<reserve_n|reserve_n_impl|tensor_range>: failed to allocate {where:word} buffer of size "
        "{requested:n}",
        weight=Weight.DRIVER,
        refine=_by_its_device,
    ),
    _llama(
        "error loading model: unable to allocate {where:word} buffer",
        weight=Weight.DRIVER,
        refine=_by_its_device,
    ),
    _llama("ggml_vulkan: Device memory allocation of size {requested:n} failed"),
    _llama("allocateMemory: ErrorOutOfDeviceMemory", weight=Weight.DRIVER),
    _llama("error: failed to allocate buffer, size = {requested}", backend="mps"),
    _llama("failed to allocate <buffer for kv cache|compute buffers>", weight=Weight.HINT),
    _llama_host("cpu_buffer_type_alloc_buffer: failed to allocate buffer of size {requested:n}"),
    _llama_host("insufficient memory (attempted to allocate {requested})"),
    _remark("llama.cpp", "failed to allocate {size} of pinned memory"),
    _remark("llama.cpp", "failed to mlock"),
)

PARSERS = (*_TRANSFORMERS, *_VLLM, *_SGLANG, *_OLLAMA, *_LLAMA_CPP)
