"""Explains a GPU error from the allocator, the driver, the failing frames and the holders."""

import math
import os
import sys
from dataclasses import replace
from typing import Any

from nbmem import frameworks
from nbmem.diagnosis.from_log.explanation import explain_message
from nbmem.diagnosis.gpu_causes.findings import cause_findings, failure_figures
from nbmem.diagnosis.gpu_causes.ranking import GpuFailure, divide, rank_causes
from nbmem.diagnosis.oom.gpu import GpuFacts, gpu_findings
from nbmem.diagnosis.oom.tensors import TensorFacts
from nbmem.frameworks import cuda_driver
from nbmem.heap import libraries
from nbmem.kernel.holders import listing, shell_caches
from nbmem.kernel.oom.failing_code import FailingCode
from nbmem.kernel.oom.inventory import Inventory
from nbmem.kernel.oom.names_in_use import names_in_use
from nbmem.kernel.session import Session
from nbmem.model.cells import CellRecord
from nbmem.model.explanation import Explanation
from nbmem.model.gpus import DriverReading, GpuProcess, PoolReading, card_of, index_of
from nbmem.model.message import Message
from nbmem.model.oom import Kept
from nbmem.model.sizes import MIB

_FRAMEWORKS = {"pytorch": "PyTorch", "tensorflow": "TensorFlow", "jax": "JAX", "cupy": "CuPy"}
_NOTABLE = 0.02
_ROUNDING = 16 * MIB  # a message gives GiB to two decimals


def explain_gpu(
    session: Session,
    error: BaseException,
    message: Message,
    code: FailingCode,
    record: CellRecord | None,
) -> Explanation:
    """Its title is the event without the place."""
    session.status()
    pools, cards = frameworks.read_pools(), session.cards()
    pool = _failing_pool(message, pools)
    if pool is None:
        return _without_a_pool(message, cards)
    others = [p for p in pools if p.device.ordinal == pool.device.ordinal and p is not pool]
    segments = _segments(pool)
    failure = replace(
        _failure(message, pool, others, card_of(pool.device, cards)),
        device=index_of(pool.device, cards),
        expandable_segments=any(segment.get("is_expandable") for segment in segments),
    )
    causes = rank_causes(failure)
    if pool.framework != "PyTorch":  # the other two are told in PyTorch's terms
        causes = tuple(c for c in causes if c not in ("fragmentation", "process_limit"))
    place = f"{pool.device.backend}:{pool.device.ordinal}"
    inventory, tensors = _read_tensors(session, error, code, failure, place)
    least = int(failure.whole * _NOTABLE)
    blocks = (block for segment in segments for block in segment["blocks"])
    facts = GpuFacts(
        tensors,
        inventory.largest(least),
        _growth_left([*session.history, *filter(None, [record])], failure.device, least),
        inventory.held_by_error.at(place),
        others,
        [name for name in listing.loaded_preallocators() if name != pool.framework],
        max((block["size"] for block in blocks if block["state"] == "inactive"), default=None),
    )
    is_plain = message.topic in ("allocation", "outside-allocator") and causes
    findings = gpu_findings(facts, causes) if is_plain else explain_message(message).findings
    divisions = [divide(failure)]
    if causes[:1] == ("live_tensors",):
        earlier = sum(idle.size for idle in tensors.idle if idle.sort == "error")
        divisions.append(inventory.divide(failure.allocated or 0, earlier))
    return Explanation(
        "gpu_oom",
        message.origin,
        f"GPU {failure.device} ran out of memory",
        _public_facts(message, failure),
        causes,
        findings,
        (" ".join([*failure_figures(failure), "This is the GPU's own memory, not RAM or disk."]),),
        tuple(filter(None, divisions)),
    )


def _failing_pool(message: Message, pools: tuple[PoolReading, ...]) -> PoolReading | None:
    """By the framework and device that the message names; else the fullest."""
    name, ordinal = _FRAMEWORKS.get(message.origin or ""), message.facts.get("device")
    fitting = [
        pool
        for pool in (*pools, *_unused_pytorch_pool(message))
        if name in (None, pool.framework) and ordinal in (None, pool.device.ordinal)
    ]
    return max(fitting, key=lambda pool: pool.reserved or pool.allocated, default=None)


def _unused_pytorch_pool(message: Message) -> list[PoolReading]:
    """A device on which PyTorch's very first request failed has no reading yet."""
    cuda = sys.modules.get("torch.cuda")
    if (
        message.origin != "pytorch"
        or "device" not in message.facts
        or not (cuda and cuda.is_initialized())
    ):
        return []
    return [PoolReading("PyTorch", cuda_driver.device(message.facts["device"]), 0, 0)]


def _without_a_pool(message: Message, cards: tuple[DriverReading, ...]) -> Explanation:
    """CUDA could not even start, or the library keeps no counters: only the driver knows more."""
    reported = replace(explain_message(message), title="The GPU ran out of memory")
    card = min((c for c in cards if c.free is not None), key=lambda c: c.free or 0, default=None)
    if card is None or "allocated" in message.facts:
        return reported
    failure = GpuFailure(
        message.facts.get("requested"), card.capacity, card.free, 0, 0, None, card.process,
        _neighbours(card, None), card.index,
    )  # fmt: skip
    causes = rank_causes(failure)
    if not causes or causes[0] == "non_framework":
        return reported
    return replace(
        reported,
        title=f"GPU {card.index} ran out of memory",
        causes=causes[:1],
        findings=cause_findings(failure, causes[:1]),
        figures=failure_figures(failure),
        divisions=tuple(filter(None, [divide(failure)])),
    )


def _failure(
    message: Message, pool: PoolReading, others: list[PoolReading], card: DriverReading | None
) -> GpuFailure:
    """The message has the moment of the failure; the present readings fill in what it lacks."""
    failure = GpuFailure.from_message(message)
    pooled_now = pool.allocated if pool.reserved is None else pool.reserved
    if failure.allocated is None or failure.reserved is None:
        failure = replace(failure, allocated=pool.allocated, reserved=pooled_now)
    if card is None:
        return replace(failure, capacity=failure.capacity or pool.device.capacity)
    if failure.capacity is None:
        failure = replace(failure, capacity=card.capacity or pool.device.capacity, free=card.free)
    if card.process and pool.reserved is None:  # TensorFlow's pool is all that the process has
        own = card.process - sum(other.reserved or 0 for other in others)
        failure = replace(failure, reserved=max(own, pool.allocated), process_used=card.process)
    elif card.process:
        outside = max(0, card.process - pooled_now)
        failure = replace(failure, process_used=failure.pooled + outside, presumed_pid=None)
    if card.processes is not None:
        failure = replace(failure, neighbours=_neighbours(card, failure.presumed_pid))
    if failure.process_used and not failure.neighbours and failure.rest < _ROUNDING:
        failure = replace(failure, process_used=failure.process_used + failure.rest)
    return failure


def _neighbours(card: DriverReading, presumed_pid: int | None) -> tuple[GpuProcess, ...]:
    return tuple(p for p in card.processes or () if p.pid not in (os.getpid(), presumed_pid))


def _segments(pool: PoolReading) -> list[dict[str, Any]]:
    if pool.framework != "PyTorch" or pool.device.backend != "cuda":
        return []
    segments = libraries.attempt(lambda torch: torch.cuda.memory_snapshot(), sys.modules["torch"])
    return [segment for segment in segments or () if segment["device"] == pool.device.ordinal]


def _read_tensors(
    session: Session, error: BaseException, code: FailingCode, failure: GpuFailure, place: str
) -> tuple[Inventory, TensorFacts]:
    site, work, accumulations = code.user_sites[-1] if code.user_sites else None, None, []
    in_use = names_in_use(code, session.shell)
    if site and "torch" in sys.modules:
        from nbmem.kernel.oom import models
        from nbmem.kernel.oom.accumulations import find_accumulations

        site, inputs = models.caller_of(code) or site, shell_caches.inputs(session.shell)
        work = libraries.attempt(
            lambda caller: models.read_work(code, caller, inputs, in_use), site
        )
        accumulations = find_accumulations(code, shell_caches.variables(session.shell), inputs)
    inventory = Inventory(
        session, error, place, [accumulation.identity for accumulation in accumulations]
    )
    kept = [
        accumulation.measured(inventory.reach_of(accumulation.identity), place)
        for accumulation in accumulations
    ]
    statement, total = code.statement_at(site), inventory.total
    in_use |= {_root_of(item) for item in kept}

    unseen = max(0, (failure.allocated or 0) - total.at(place)) if inventory.is_complete else 0
    idle = inventory.idle(in_use, unseen)
    unseen -= sum(part.size for part in idle if part.sort == "error")
    accumulated = max((item.size for item in kept if item.members in ("graphs", "sum")), default=0)
    graphs = max(
        0, total.at(place, "activations", "saved") - inventory.graphs_outside(in_use) - accumulated
    )
    step = graphs + inventory.held_by_error.at(place, "data")
    if not statement.has_comprehension:
        step += unseen
    elif work and work.builds_graph:
        graphs += unseen
    state = total.at(place, "gradients", "optimizer state")
    return inventory, TensorFacts(failure, statement, work, kept, idle, step, graphs, state)


def _root_of(kept: Kept) -> str:
    return kept.name.partition(".")[0].partition("[")[0]


def _growth_left(records: list[CellRecord], index: int | None, least: int) -> dict[int, int]:
    """Each cell's growth lies on the ones before, and a fall undoes the latest first.

    Going backwards, a cell keeps what is below the lowest level since. That also counts what a
    button freed between cells.
    """
    left, lowest = {}, math.inf
    for record in reversed(records):
        for gpu in record.gpus:
            if gpu.index == index and gpu.before is not None and gpu.after is not None:
                size = int(min(lowest, gpu.after) - gpu.before)
                if size >= least and record.execution_count:
                    left[record.execution_count] = size
                lowest = min(lowest, gpu.before, gpu.after)
    return left


def _public_facts(message: Message, failure: GpuFailure) -> dict[str, int]:
    names = (
        "requested",
        "capacity",
        "free",
        "allocated",
        "reserved",
        "allowed",
        "process_used",
        "device",
    )
    known = {name: value for name in names if (value := getattr(failure, name)) is not None}
    return message.facts | known
