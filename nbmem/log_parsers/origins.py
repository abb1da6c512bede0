"""Who reported an error whose words are the driver's or the language's own."""

from dataclasses import replace

from nbmem.log_parsers.signs import Scene
from nbmem.model.frameworks import FRAMEWORKS
from nbmem.model.message import Message

_MARKS = {
    **{key: framework.marks for key, framework in FRAMEWORKS.items()},
    "thrust": ("thrust", "bad_alloc: cudaerror"),
    "numba": ("numba", "cudaapierror", "results in"),
    "pycuda": ("pycuda",),
    "xgboost": ("xgboost",),
    "lightgbm": ("lightgbm",),
    "catboost": ("catboost",),
    "onnxruntime": ("onnxruntime",),
    "paddle": ("paddle",),
    "caffe": ("caffe/", "caffe::", "check failed: status ==", "check failed: error =="),
    "kaldi": ("kaldi", "cu-allocator", "cu-device", "(nnet"),
    "nccl": ("nccl",),
    "llama.cpp": ("ggml", "llama_", "llama runner"),
    "darknet": ("darknet",),
    "triton": ("triton error",),
    "tensorrt": ("[trt]", "tensorrt"),
}
_IN_THE_SAME_MESSAGE = 40


def attributed(message: Message, scene: Scene) -> Message:
    """Names the failure after the library that is mentioned closest to it, if any is."""
    own_line = scene.after.words[:_IN_THE_SAME_MESSAGE].partition("\n")[0]
    lead = (scene.before.words + own_line).lower().replace("\n", " ")
    places = {origin: max(map(lead.rfind, marks)) for origin, marks in _MARKS.items()}
    nearest = max(places, key=places.__getitem__)
    if places[nearest] >= 0:
        return replace(message, origin=nearest)
    rest = scene.after.words[:400].lower()
    later = (origin for origin, marks in _MARKS.items() if any(mark in rest for mark in marks))
    return replace(message, origin=next(later, message.origin))
