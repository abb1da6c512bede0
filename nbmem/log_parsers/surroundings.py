"""Which program a failure happened inside, and at what stage. Its own settings are the remedy."""

import re
from dataclasses import replace

from nbmem.model.message import Message, Stage

# Each as its tracebacks and loggers spell it, which a list of installed packages does not.
_PROGRAMS = {
    "sglang": r"sglang[/\\.]\w|mem.fraction.static",
    "vllm": r"vllm[/\\.]\w|vllmworker|enginecore|gpu_model_runner|gpu_memory_utilization",
    "ollama": r"ollama[\[./:_]|llama runner",
    "llama.cpp": r"ggml[_-]|llama_(?:cpp|model|kv|context)",
    "spark": r"py4j|pyspark|org\.apache\.spark|sparkexception|executorlost|tasksetmanager",
    "lightgbm": r"lightgbm(?:error|[/\\\]])",
    "catboost": r"catboost(?:error|[/\\])",
    "xgboost": r"xgboost(?:error|[/\\])",
    "joblib": r"joblib[/\\.]\w",
    "polars": r"polars[/\\.]\w",
    "transformers": r"transformers[/\\]\w|bitsandbytes[/\\]\w",
}
_STAGES: dict[Stage, str] = {
    "kv-cache": r"buffer for kv cache|kv_cache_init.{0,3}failed",
    "compute": r"failed to allocate compute|gallocr_reserve",
    "graphs": r"capture cuda graph failed|in capture_model",
    "executor": r"\bexecutor (?!driver)\d+(?:\)| exited)|exception in task.{0,400}coarsegrained",
    "generating": r"in (?:generate|_sample)\b",
    "evaluating": r"nested_concat|pad_and_concatenate",
    "training": r"in (?:training_step|_inner_training_loop)\b",
    "loading": r"error loading model|in (?:from_pretrained|load_model|_load_pretrained_model)\b",
}


def with_surroundings(message: Message, text: str) -> Message:
    """`text` is not cleaned, since a logger's prefix may be all that names the program."""
    if message.kind in ("none", "snapshot"):
        return message
    lower = text.lower()
    within = next((name for name, marks in _PROGRAMS.items() if re.search(marks, lower)), None)
    stage = next((name for name, marks in _STAGES.items() if re.search(marks, lower)), None)
    return replace(message, within=within, stage=stage)
