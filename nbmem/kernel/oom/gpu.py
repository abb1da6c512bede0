"""Gathers the facts of a GPU error: from the allocator, the driver, the frames and the holders."""

import contextlib
import importlib.util
import os
import sys
from dataclasses import replace
from typing import Any

from nbmem import frameworks
from nbmem.diagnosis.gpu_causes.ranking import GpuFailure
from nbmem.diagnosis.oom import gpu as rules
from nbmem.diagnosis.oom import gpu_failure
from nbmem.diagnosis.oom.facts import TensorFacts, Tools
from nbmem.diagnosis.releases import with_keeping
from nbmem.faults import FaultBoundary
from nbmem.frameworks import cuda_driver
from nbmem.kernel.holders import shell_caches
from nbmem.kernel.oom import cycles
from nbmem.kernel.oom.edits import with_edits
from nbmem.kernel.oom.failing_code import FailingCode
from nbmem.kernel.oom.inventory import Inventory
from nbmem.kernel.oom.names_in_use import names_in_use
from nbmem.kernel.oom.program import Program
from nbmem.kernel.session import Session
from nbmem.model.cells import CellRecord
from nbmem.model.explanation import Explanation
from nbmem.model.gpus import PoolReading, card_of
from nbmem.model.message import Message
from nbmem.model.oom import SpareGpu


def explain_gpu(
    session: Session,
    error: BaseException,
    message: Message,
    code: FailingCode,
    record: CellRecord | None,
    program: Program,
) -> Explanation:
    ram = session.status().ram
    pools, cards = frameworks.read_pools(), session.cards()
    pool = gpu_failure.failing_pool(message, [*pools, *_unused_pytorch_pool(message)])
    if pool is None:
        return rules.explain_without_pool(message, cards, os.getpid())
    others = [p for p in pools if p.device.ordinal == pool.device.ordinal and p is not pool]
    segments = _segments(pool)
    is_expandable = any(segment.get("is_expandable") for segment in segments)
    failure = gpu_failure.reconstruct(message, pool, others, cards, os.getpid(), is_expandable)
    place = f"{pool.device.backend}:{pool.device.ordinal}"
    inventory, tensors = _read_tensors(session, error, code, failure, place, program)
    tensors = replace(
        _with_garbage(tensors, code, pool, inventory.total.at(place)),
        setup=program.setup(),
        free_ram=ram.available,
        spare=_spare_gpu(session, pool, inventory, program),
        tools=_tools(pool),
    )
    blocks = (block for segment in segments for block in segment["blocks"])
    facts = rules.GpuFacts(
        tensors=tensors,
        largest=inventory.largest(),
        records=[*session.history.records(), *filter(None, [record])],
        held_by_error=inventory.held_by_error.at(place),
        owners=list(inventory.owners()),
        is_complete=inventory.is_complete,
        other_pools=others,
        preallocators=[item for item in frameworks.preallocators() if item != failure.framework],
        largest_cached_block=max(
            (b["size"] for b in blocks if b["state"] == "inactive"), default=0
        ),
    )
    explanation = rules.explain(message, facts)
    # The whole step may need far more than the request that failed.
    if idle := sum(part.size for part in tensors.idle if part.sort in ("variables", "models")):
        with FaultBoundary("looking for what could be parked"):
            staying = {*names_in_use(code, session.shell), *program.about_to_be_replaced()}
            keeping = inventory.keeping(idle * 19 // 20, ram.available, staying)
            explanation = replace(explanation, findings=with_keeping(explanation.findings, keeping))
    return with_edits(explanation, code, program, inventory, tensors.room)


def _with_garbage(
    facts: TensorFacts, code: FailingCode, pool: PoolReading, found: int
) -> TensorFacts:
    """Only a large remainder is worth the time that a collection takes."""
    collected = cycles.collect(pool.device) if facts.is_telling(pool.allocated - found) else 0
    is_replacing = facts.is_telling(facts.unseen) and not (facts.work and facts.work.layers)
    if name := cycles.loop_variable_in_a_cycle(code) if is_replacing else None:
        return replace(facts, garbage=max(collected, facts.unseen), in_a_cycle=name)
    return replace(facts, garbage=collected)


def _spare_gpu(
    session: Session, pool: PoolReading, inventory: Inventory, program: Program
) -> SpareGpu | None:
    if (pool.framework, pool.device.backend) != ("pytorch", "cuda"):
        return None
    spares = []
    for ordinal in set(range(sys.modules["torch"].cuda.device_count())) - {pool.device.ordinal}:
        if (card := card_of(cuda_driver.device(ordinal), session.cards())) and card.free:
            spares.append((card.free, ordinal))
    if not spares:
        return None
    free, ordinal = max(spares)
    return SpareGpu(ordinal, free, inventory.on_device(program.read_from_earlier()))


def _tools(pool: PoolReading) -> Tools:
    torch = sys.modules.get("torch")
    if torch is None or (pool.framework, pool.device.backend) != ("pytorch", "cuda"):
        return Tools()
    version = getattr(sys.modules.get("transformers"), "__version__", "5.0").split(".")
    has_setter = hasattr(torch._C, "_accelerator_setAllocatorSettings")
    return Tools(
        packages=frozenset(filter(importlib.util.find_spec, ["peft", "bitsandbytes"])),
        has_bfloat16=torch.cuda.get_device_capability(pool.device.ordinal)[0] >= 8,
        has_adafactor=hasattr(torch.optim, "Adafactor"),
        dtype_keyword="dtype" if (int(version[0]), int(version[1])) >= (4, 56) else "torch_dtype",
        allocator_setter=None
        if sys.platform == "win32"
        else "torch._C._accelerator_setAllocatorSettings"
        if has_setter
        else "torch.cuda.memory._set_allocator_settings",
    )


def _unused_pytorch_pool(message: Message) -> list[PoolReading]:
    """A device on which PyTorch's very first request failed has no reading yet."""
    cuda, device = sys.modules.get("torch.cuda"), message.facts.get("device")
    if message.origin != "pytorch" or device is None or not (cuda and cuda.is_initialized()):
        return []
    return [PoolReading("pytorch", cuda_driver.device(device), 0, 0)]


def _segments(pool: PoolReading) -> list[dict[str, Any]]:
    if pool.framework == "pytorch" and pool.device.backend == "cuda":
        with contextlib.suppress(RuntimeError):  # only the native allocator has snapshots
            segments = sys.modules["torch"].cuda.memory_snapshot()
            return [segment for segment in segments if segment["device"] == pool.device.ordinal]
    return []


def _read_tensors(
    session: Session,
    error: BaseException,
    code: FailingCode,
    failure: GpuFailure,
    place: str,
    program: Program,
) -> tuple[Inventory, TensorFacts]:
    site, work, found = code.innermost_user_site, None, []
    in_use = names_in_use(code, session.shell)
    if site and "torch" in sys.modules:
        from nbmem.kernel.oom import accumulations, models

        site, inputs = models.caller_of(code) or site, shell_caches.inputs(session.shell)
        with FaultBoundary("reading the model that failed"):
            work = models.read_work(code, site, inputs)
        if work and work.stage == "building":  # the statement that asks for the whole model
            site = code.user_sites[0] if code.user_sites[0].statement else site
        found = accumulations.find_accumulations(
            code, shell_caches.variables(session.shell), inputs, program.read_from_earlier()
        )
    inventory = Inventory(session, error, place, [item.identity for item in found])
    in_use |= {item.variable for item in found}
    total = inventory.total
    unseen = max(0, (failure.allocated or 0) - total.at(place)) if inventory.is_complete else 0
    return inventory, TensorFacts(
        failure=failure,
        statement=code.statement_at(site),
        work=work,
        kept=[item.measured(inventory.reach_of(item.identity), place) for item in found],
        idle=inventory.idle(in_use, unseen),
        graphs=total.at(place, "activations", "saved") - inventory.graphs_outside(in_use),
        locals=inventory.held_by_error.at(place, "data"),
        unseen=unseen,
        indirect=inventory.indirect(),
    )
