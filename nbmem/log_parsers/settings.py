"""Settings that bear on memory, as they stand in a pasted script or in PyTorch's complaint."""

import re

from nbmem.log_parsers.signs import TableParser, Weight
from nbmem.log_parsers.wording import Text, Wording
from nbmem.model.machine import AllocatorSetting, Machine
from nbmem.model.message import Message
from nbmem.model.sizes import KIB

# PyTorch's own advice, "try setting ...", is left out: pasted, it may be broken in mid-word.
_ASSIGNMENT = re.compile(
    r"(PYTORCH_(?:CUDA_|HIP_)?ALLOC_CONF)[\"'\]]{0,2} ?= ?"
    r"(?:\"([^\"\n]{1,300})\"|'([^'\n]{1,300})'|([\w:.,=\[\]-]{0,300}[\w\]])(?= |$))",
    re.MULTILINE,
)
_REJECTED = Wording(
    "Unrecognized <CachingAllocator option: {key:word}|key {name:word} in CUDA allocator>"
)
_ADDRESS_LIMIT = Wording("<ulimit -v|virtual memory (kbytes, -v)> {size:n}")
_STRICT = Wording("overcommit_memory = 2")


def _limits(text: Text) -> Message | None:
    limit = _ADDRESS_LIMIT.last(text)
    size = limit.figures.get("size", 0) * KIB if limit else None
    is_strict = _STRICT.first(text) is not None
    machine = Machine(address_limit=size, strict_overcommit=is_strict)
    return Message(machine=machine) if size or is_strict else None


def _allocator(text: Text) -> Message | None:
    values = {
        found[1]: found[2] or found[3] or found[4]
        for found in _ASSIGNMENT.finditer(text.words)
        if b"unallocated" not in text.between(found.start() - 120, found.start()).letters
    }
    if not values and (rejected := _REJECTED.last(text)):
        values["PYTORCH_CUDA_ALLOC_CONF"] = rejected.words.get("key") or rejected.words["name"]
    settings = tuple(AllocatorSetting(*item) for item in values.items() if "$" not in item[1])
    return Message(origin="pytorch", machine=Machine(settings=settings)) if settings else None


PARSERS = (
    TableParser(_allocator, [b"allocconf", b"unrecognized"], Weight.REMARK),
    TableParser(_limits, [b"ulimitv", b"kbytesv", _STRICT.cue], Weight.REMARK),
)
