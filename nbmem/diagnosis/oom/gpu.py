"""The findings under a GPU error: the shared causes, told with what only the kernel knows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from nbmem.diagnosis.gpu_causes.findings import cause_findings
from nbmem.diagnosis.oom.idle import freeing_verdict, release_this_error
from nbmem.diagnosis.oom.shapes import accidental_broadcast
from nbmem.diagnosis.oom.tensors import TensorFacts, find_patterns
from nbmem.diagnosis.reconciliation import PREALLOCATION_SETTINGS
from nbmem.model.explanation import Cause
from nbmem.model.findings import Finding, Remedy
from nbmem.model.gpus import PoolReading
from nbmem.model.holders import Holder, in_words
from nbmem.model.sizes import MIB, format_size

_WORTH_RELEASING = 64 * MIB


@dataclass(frozen=True)
class GpuFacts:
    tensors: TensorFacts
    largest: Sequence[tuple[Holder, int]]
    """Holders other than this error, with their bytes on this GPU."""
    cells: Mapping[int, int]
    """What is left of each cell's growth on this GPU."""
    held_by_error: int
    other_pools: Sequence[PoolReading]
    """Those of the frameworks that did not fail."""
    preallocators: Sequence[str]
    """Loaded libraries that take most of the card when they start."""
    largest_cached_block: int | None


def gpu_findings(facts: GpuFacts, causes: Sequence[Cause]) -> tuple[Finding, ...]:
    """The primary cause first; under live tensors, their patterns before the summary."""
    findings: list[Finding] = []
    for finding in cause_findings(facts.tensors.failure, causes):
        is_primary = not findings
        if finding.code == "live-tensors":
            patterns = find_patterns(facts.tensors)
            findings += [
                *patterns[: None if is_primary else 1],
                _live_tensors(finding, facts, is_primary),
            ]
        elif finding.code == "request-too-large":
            findings += _request_too_large(finding, facts.tensors)
        elif finding.code == "non-framework":
            findings.append(_non_framework(finding, facts))
        elif finding.code == "fragmentation" and facts.largest_cached_block:
            piece = f"The largest piece is {format_size(facts.largest_cached_block)}."
            findings.append(replace(finding, evidence=(*finding.evidence, piece)))
        else:
            findings.append(finding)
    is_offered = any(remedy.action for finding in findings for remedy in finding.remedies)
    if findings and not is_offered and facts.held_by_error >= _WORTH_RELEASING:
        remedies = (*findings[-1].remedies, release_this_error(facts.held_by_error))
        findings[-1] = replace(findings[-1], remedies=remedies)
    return tuple(findings)


def _live_tensors(finding: Finding, facts: GpuFacts, is_primary: bool) -> Finding:
    failure, evidence = facts.tensors.failure, []
    if facts.largest:
        evidence.append(f"Largest: {in_words(_with_size(*entry) for entry in facts.largest[:3])}.")
    if facts.cells:
        cells = sorted(facts.cells.items(), key=lambda item: item[1], reverse=True)
        evidence.append(
            f"Taken by {in_words(f'cell {n} ({format_size(s)})' for n, s in cells[:3])}."
        )
    if is_primary and failure.shortfall:
        verdict = freeing_verdict(facts.tensors.idle, failure.shortfall)
        evidence.append(
            " ".join([f"The request is {format_size(failure.shortfall)} short.", *verdict])
        )
    size = f"{format_size(failure.allocated)} ({(failure.allocated or 0) / failure.whole:.0%})"
    title = f"This kernel's own tensors {'' if is_primary else 'also '}take {size}"
    return replace(finding, title=title, evidence=tuple(evidence))


def _with_size(holder: Holder, size: int) -> str:
    is_made = holder.execution_count and holder.kind == "variable"
    made = f", from cell {holder.execution_count}" if is_made else ""
    return f"{holder.label} ({format_size(size)}{made})"


def _request_too_large(finding: Finding, facts: TensorFacts) -> list[Finding]:
    mistake = accidental_broadcast(facts.statement, facts.failure.requested)
    batches = [f for f in find_patterns(facts) if f.code in ("whole-data-set", "batch-too-large")]
    if specific := [mistake] if mistake else batches:
        return [*specific, replace(finding, remedies=())]
    shapes = in_words(f"`{operand.name}` `{operand.shape}`" for operand in facts.statement.operands)
    evidence = [f"The failing statement has {shapes}."] if shapes else []
    return [replace(finding, evidence=(*finding.evidence, *evidence))]


def _non_framework(finding: Finding, facts: GpuFacts) -> Finding:
    evidence, remedies = list(finding.evidence), []
    for pool in facts.other_pools:
        if pool.reserved and pool.reserved >= _WORTH_RELEASING:
            sizes = (
                f"{format_size(pool.reserved)}, of which {format_size(pool.allocated)} is in use"
            )
            evidence.append(f"{pool.framework}'s pool has {sizes}.")
            cached = pool.reserved - pool.allocated
            if pool.framework not in PREALLOCATION_SETTINGS and cached >= _WORTH_RELEASING:
                text = f"Empty {pool.framework}'s pool, then run the cell again."
                remedies.append(Remedy(text, None, cached, None, "free"))
    if names := facts.preallocators:
        settings = (PREALLOCATION_SETTINGS[name] for name in names)
        code = "\n".join(["import os", *(f'os.environ["{k}"] = "{v}"' for k, v in settings)])
        who = in_words(names)
        evidence.append(
            f"{who} {'is' if len(names) == 1 else 'are'} loaded, perhaps by another package, and "
            "takes most of the card at first use. That is preallocation, not a leak."
        )
        remedies.append(Remedy("Restart, and run this before any import.", code))
        finding = replace(finding, title=f"{who} has reserved the GPU beside PyTorch")
    elif not remedies and facts.tensors.failure.backend != "mps":
        evidence.append("Neither TensorFlow nor JAX is loaded, so another native library has it.")
        remedies.append(Remedy("Close that library's sessions or models; failing that, restart."))
    return replace(finding, evidence=tuple(evidence), remedies=tuple(remedies) or finding.remedies)
