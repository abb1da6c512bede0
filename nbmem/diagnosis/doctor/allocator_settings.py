"""Whether PyTorch will accept its allocator setting. The keys are those of PyTorch 2.14."""

import difflib
import re
from collections.abc import Callable

from nbmem.model.findings import Finding, Remedy
from nbmem.model.machine import AllocatorSetting, Machine

_NEWEST_KNOWN = (2, 14)

# For each key, what it takes: in words, and as a test.
_Check = tuple[str, Callable[[str], object]]
_SWITCH: _Check = ("`True` or `False`, with the capital", lambda value: value in ("True", "False"))
_COUNT: _Check = ("a whole number", lambda value: re.match(r"\d", value))
_SPLIT: _Check = ("a whole number of MiB, 20 or more", lambda value: _number(value) >= 20)
_KEYS: dict[str, _Check] = {
    "backend": (
        "`native` or `cudaMallocAsync`",
        lambda v: re.fullmatch(r"native|\w+MallocAsync", v),
    ),
    "garbage_collection_threshold": ("a number between 0 and 1", lambda v: 0 < _number(v) < 1),
    "per_process_memory_fraction": ("a number from 0 to 1", lambda v: 0 <= _number(v) <= 1),
    "roundup_power2_divisions": ("a power of 2", lambda v: v[:1] == "[" or _is_power_of_2(v)),
    "expandable_segments_handle_type": ("a kind of handle", bool),
    **dict.fromkeys(("max_split_size_mb", "max_non_split_rounding_mb"), _SPLIT),
    **dict.fromkeys(
        (
            *("large_segment_size_mb", "pinned_num_register_threads", "pinned_max_cached_size_mb"),
            *("pinned_reserve_segment_size_mb", "pinned_max_round_threshold_mb"),
            "roundup_bypass_threshold_mb",
        ),
        _COUNT,
    ),
    **dict.fromkeys(
        (
            *("expandable_segments", "graph_capture_record_stream_reuse", "pinned_free_catch_all"),
            *("release_lock_on_cudamalloc", "release_lock_on_hipmalloc", "throw_on_cudamalloc_oom"),
            *("pinned_use_cuda_host_register", "pinned_use_hip_host_register"),
            "pinned_use_background_threads",
        ),
        _SWITCH,
    ),
}
_REJECTED_UP_TO = {"expandable_segments": (2, 0), "per_process_memory_fraction": (2, 5)}


def bad_allocator_setting(machine: Machine) -> Finding | None:
    evidence, remedies = [], []
    for setting in machine.settings:
        items = re.findall(r"(?:\[[^\]]{0,300}\]|[^,])+", "".join(setting.value.split()))
        faults = {item: fault for item in items if (fault := _fault(item, setting))}
        evidence += [f"`{setting.variable}`: {fault}" for fault in faults.values()]
        if setting.is_too_late and not faults:
            evidence.append(
                f"`{setting.variable}` was set too late: PyTorch had already read it, and does so "
                "only once."
            )
        if valid := ",".join(item for item in items if item not in faults):
            code = f'import os\nos.environ["{setting.variable}"] = "{valid}"'
            remedy = Remedy("Restart, and run this before importing torch.", code)
        else:
            remedy = Remedy(f"Correct or remove `{setting.variable}`, and restart.")
        remedies += [remedy] if faults or setting.is_too_late else []
    if not evidence:
        return None
    title = "An allocator setting does not do what it was meant to"
    return Finding("bad-allocator-setting", title, tuple(evidence), tuple(remedies))


def _fault(item: str, setting: AllocatorSetting) -> str | None:
    key, _, value = item.partition(":")
    version = setting.torch_version
    if key not in _KEYS:
        similar = difflib.get_close_matches(key.partition("=")[0], _KEYS, 1, 0.75)
        if not similar and version and version > _NEWEST_KNOWN:
            return None
        hint = f" Did you mean `{similar[0]}:VALUE`?" if similar else ""
        return f"the option `{key}` does not exist.{hint}"
    if version and version <= _REJECTED_UP_TO.get(key, ()):
        return f"PyTorch {version[0]}.{version[1]} does not know `{key}` yet."
    expected, is_valid = _KEYS[key]
    return None if is_valid(value) else f"`{key}` takes {expected}, not `{value or ' '}`."


def _number(value: str) -> float:
    """Parses a number as C does: up to the first character that is not part of it."""
    match = re.match(r"\d+\.?\d*|\.\d+", value)
    return float(match[0]) if match else -1


def _is_power_of_2(value: str) -> bool:
    return value.isdecimal() and len(value) < 10 and int(value).bit_count() <= 1
