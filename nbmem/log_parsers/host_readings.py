"""Pasted readings of RAM: `/proc/meminfo`, `free`, `top`, `ps`, a process's status, slabinfo."""

import re
from dataclasses import replace

from nbmem.log_parsers.signs import TableParser
from nbmem.log_parsers.wording import Text, Wording, to_bytes
from nbmem.model.machine import HostMemory, Machine, Process, Slab, Unified
from nbmem.model.message import Message
from nbmem.model.sizes import GIB, KIB, MIB

_PAGE = 4096
_SIZE = r"\d[\d.,]{0,20}(?:[KMGTPkmgtp]i?B?|B)?"

_MEMINFO_LINE = re.compile(r"\b([A-Z][\w()]{1,24}):\s?(\d{1,15})(\s?kB)?")
_FREE_ROW = re.compile(rf"\b(Mem|Swap):((?:\s{_SIZE}){{3,7}})(?![\w.,%/])(?! (?:total|used))")
_TOP_ROW = re.compile(r"(?:([KMGT])iB\s)?(Mem|Swap)\s?:\s?(\d[^\n]{0,120})")
_TOP_FIGURE = re.compile(rf"({_SIZE})[\s+](total|free|used|buff/cache|avail)")
_TOP_PROCESS = re.compile(
    rf"^(\d{{1,8}}) \S{{1,32}} (?:-?\d{{1,3}}|rt) -?\d{{1,2}} ({_SIZE}) ({_SIZE}) {_SIZE} [RSDIT] "
    r"[\d.,]{1,6} [\d.,]{1,6} \S{1,12} (\S{1,200})",
    re.MULTILINE,
)
_PS_PROCESS = re.compile(
    r"^\S{1,32} (\d{1,8}) [\d.]{1,6} [\d.]{1,6} (\d{1,15}) (\d{1,15}) \S{1,10} [RSDIT]\S{0,4} "
    r"\S{1,8} \S{1,12} (\S{1,200})",
    re.MULTILINE,
)
_STATUS = Wording("VmSize: {virtual} ... VmRSS: {resident}")
_SLABINFO_ROW = re.compile(
    r"(?<!\S)([A-Za-z:][\w:()./-]{0,60})\s(\d{1,15})\s\d{1,15}\s\d{1,9}\s\d{1,6}\s(\d{1,6})\s:\s"
    r"tunables(?:\s\d{1,6}){3}\s:\sslabdata\s\d{1,15}\s(\d{1,15})"
)
_SLABTOP_ROW = re.compile(
    r"(?<!\S)\d{1,15} (\d{1,15}) \d{1,3}% [\d.,]{1,9}K \d{1,15} \d{1,6} (\d{1,15})K (\S{1,60})"
)


def _snapshot(machine: Machine, **figures: int | None) -> Message:
    facts = {name: size for name, size in figures.items() if size is not None}
    return Message("snapshot", "linux", facts, machine=machine)


def _meminfo(text: Text) -> Message | None:
    lines = _MEMINFO_LINE.findall(text.words)
    info = {name: int(number) * (KIB if unit else 1) for name, number, unit in lines}
    if not info.get("MemTotal"):
        return None
    memory = HostMemory.from_meminfo(info)
    unified = Unified("Jetson", info["NvMapMemUsed"]) if "NvMapMemUsed" in info else None
    machine = Machine(memory, unified=unified)
    return _snapshot(
        machine, ram_total=memory.total, free=memory.free, swap_total=memory.swap_total
    )


def _free(text: Text) -> Message | None:
    rows = {name: cells.split() for name, cells in _FREE_ROW.findall(text.words)}
    if "Mem" not in rows:
        return None
    unit = _unit_of_free(text, rows["Mem"][0])
    total, used, free, *rest = (to_bytes(cell, bare_unit=unit) or 0 for cell in rows["Mem"])
    swap_total, swap_used, *_ = [to_bytes(c, bare_unit=unit) for c in rows.get("Swap", ("", ""))]
    memory = HostMemory(total, free, swap_total=swap_total, swap_used=swap_used)
    if len(rest) >= 3:
        shared, *caches = rest
        # Before procps 3.3.10 the last column was the cache, not what is available.
        available = None if b"sharedbufferscached" in text.letters else caches.pop()
        cache = max(0, sum(caches) - shared)
        memory = replace(memory, available=available, cache=cache, shared=shared)
    return _table_of(memory, used)


def _table_of(memory: HostMemory, used: int | None) -> Message | None:
    if not memory.total:
        return None
    return _snapshot(
        Machine(memory),
        ram_total=memory.total,
        ram_used=used,
        free=memory.free,
        swap_total=memory.swap_total,
        swap_used=memory.swap_used,
    )


def _unit_of_free(text: Text, total: str) -> int:
    """Returns the unit of `free`'s output: by its command, else KiB if that is a likely size."""
    if options := re.findall(r"\bfree(?: -[a-z]{1,4}){0,3}? -[ltw]{0,3}([bkmg])", text.words):
        return {"b": 1, "k": KIB, "m": MIB, "g": GIB}[options[-1]]
    figure = to_bytes(total) or 0
    if figure < 200_000:
        return GIB if figure < 900 else MIB
    return KIB if figure < 7 * GIB else 1


def _top_summary(text: Text) -> Message | None:
    rows: dict[str, dict[str, int | None]] = {"Mem": {}, "Swap": {}}
    for prefix, name, rest in _TOP_ROW.findall(text.words):
        unit = KIB ** ("KMGT".index(prefix or "K") + 1)
        rows[name] |= {
            key: to_bytes(size, bare_unit=unit) for size, key in _TOP_FIGURE.findall(rest)
        }
    ram, swap = rows["Mem"].get, rows["Swap"].get
    memory = HostMemory(
        ram("total") or 0,
        ram("free"),
        swap("avail"),
        ram("buff/cache"),
        swap_total=swap("total"),
        swap_used=swap("used"),
    )
    return _table_of(memory, ram("used"))


def _processes(text: Text) -> Message | None:
    rows = _TOP_PROCESS.findall(text.words) + _PS_PROCESS.findall(text.words)
    processes = {
        pid: Process(
            int(pid),
            command.rpartition("/")[2],
            to_bytes(resident, bare_unit=KIB),
            to_bytes(virtual, bare_unit=KIB),
        )
        for pid, virtual, resident, command in rows
    }
    return _snapshot(Machine(processes=tuple(processes.values()))) if processes else None


def _status(text: Text) -> Message | None:
    if not (found := _STATUS.last(text)):
        return None
    process = Process(0, "the process", found.figures.get("resident"), found.figures.get("virtual"))
    return _snapshot(Machine(processes=(process,)))


def _slabs(text: Text) -> Message | None:
    slabs = {
        name: Slab(name, int(objects), int(pages) * int(count) * _PAGE)
        for name, objects, pages, count in _SLABINFO_ROW.findall(text.words)
    } | {
        name: Slab(name, int(objects), int(size) * KIB)
        for objects, size, name in _SLABTOP_ROW.findall(text.words)
    }
    return _snapshot(Machine(slabs=tuple(slabs.values()))) if slabs else None


# Where several describe the RAM, the later and fuller one wins.
PARSERS = (
    TableParser(_top_summary, [b"memtotal"]),
    TableParser(_free, [b"totalusedfree"]),
    TableParser(_meminfo, [b"memtotal"]),
    TableParser(_processes, [b"virtres", b"vszrss"]),
    TableParser(_status, [_STATUS.cue]),
    TableParser(_slabs, [b"slabdata", b"objslab"]),
)
