"""The Linux OOM killer's report, from `dmesg`, syslog or the journal."""

import re
from dataclasses import replace

from nbmem.log_parsers.signs import Sign, TableParser, Weight
from nbmem.log_parsers.wording import Found, Text, Wording
from nbmem.model.machine import Kills, Machine, Process
from nbmem.model.message import Message

TALLY = b"kbanonrss"
"""Letters that stand once in each kill's report, to count those in parts of a log not kept."""

_KILLED = Wording(
    "Killed process {pid:n}<, UID {uid:n},|> {name:text} total-vm:{total_vm}"
    "<, anon-rss:{anon_rss}|><, file-rss:{file_rss}|><, shmem-rss:{shmem_rss}|>"
)
_CUT_SHORT = Wording("out of memory: Killed process {pid:n}< ({name:word}|>")
# Lines that name the victim, for a paste without the one above. Best first.
_CHOSEN = (
    Wording(
        "out of memory<|(oom_kill_allocating_task)>: Kill<ed|> process {pid:n}< ({name:word}|>"
    ),
    Wording("task_memcg= ... task={name:word},pid={pid:n},uid="),
    Wording("oom_reaper: reaped process {pid:n} ({name:word}"),
)
_CGROUP_LIMIT = Wording("memory: usage {usage}, limit {limit}")
_SWAP_FREE = Wording("Free swap = {size}")

# pid, uid, tgid, total_vm, rss, then a varying few; swapents and oom_score_adj end every layout
# since 3.7.
_TASK = re.compile(
    r"\[\s?(\d{1,8})\s?\]\s\d{1,10}\s\1\s(\d{1,15})\s((?:\d{1,15}\s){3,7})-?\d{1,4}\s"
)
_PAGE_SIZES = (4096, 16384, 65536)


def _read(text: Text) -> Message | None:
    reports = list(_KILLED.find(text))
    whole = {found.figures.get("pid") for found in reports}
    reports += [found for found in _CUT_SHORT.find(text) if found.figures.get("pid") not in whole]
    for wording in _CHOSEN:
        reports = reports or list(wording.find(text))
    # A log may reach us twice, through the journal and syslog.
    distinct = {
        (found.figures.get("pid"), found.figures.get("total_vm")): found for found in reports
    }
    if not distinct:
        return None
    tasks = {int(row[1]): row for row in _TASK.finditer(text.words)}
    victims = tuple(_victim(found, tasks) for found in distinct.values())
    count = len(victims) + text.kills_left_out
    facts = {"victims": count}
    if count == 1:
        figures = reports[-1].figures
        facts |= {
            name: figures[name] for name in ("pid", "total_vm", "anon_rss") if name in figures
        }
    limit, swap = _CGROUP_LIMIT.last(text), _SWAP_FREE.last(text)
    if limit and "limit" in limit.figures:
        facts["allowed"] = limit.figures["limit"]
    kills = Kills(
        count,
        victims,
        facts.get("allowed"),
        b"cgroupoutofmemory" in text.letters or b"constraintmemcg" in text.letters,
        swap.figures.get("size") if swap else None,
    )
    return Message("oom_kill", "linux", facts, "oom-killer", machine=Machine(kills=kills))


def _victim(report: Found, tasks: dict[int, re.Match[str]]) -> Process:
    figure = report.figures.get
    name = report.words.get("name", "").replace("\n", "").strip("()=, ")
    resident = sum(figure(part, 0) for part in ("anon_rss", "file_rss", "shmem_rss"))
    victim = Process(
        figure("pid", 0),
        name or "a process",
        resident if "anon_rss" in report.figures else None,
        figure("total_vm"),
        figure("anon_rss"),
    )
    if not (row := tasks.get(victim.pid)):
        return victim
    # The table counts pages, whose size the two figures for the virtual size give away.
    pages = int(row[2]) or 1
    page = min(_PAGE_SIZES, key=lambda size: abs(size * pages - (victim.virtual or 0)))
    return replace(victim, swapped=int(row[3].split()[-1]) * page)


PARSERS = (
    TableParser(
        _read, [b"killedprocess", b"killprocess", b"taskmemcg", b"oomreaper"], Weight.LIBRARY
    ),
    Sign("oom_kill", "linux", "invoked oom-killer", topic="oom-killer", weight=Weight.DRIVER),
    Sign("host_oom", "linux", "page allocation failure: order", topic="commit", weight=Weight.HINT),
)
