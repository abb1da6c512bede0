"""The rules for a machine. The same ones judge live readings and pasted ones."""

from dataclasses import replace

from nbmem.diagnosis.doctor import allocator_settings, gpu_rules, kill_rules, ram_rules
from nbmem.diagnosis.gpu_causes.ranking import GpuFailure
from nbmem.model.findings import Finding
from nbmem.model.machine import Machine, Refusal
from nbmem.model.message import Message

# What explains a failure comes before what only clears a suspect.
_RULES = (
    kill_rules.recent_oom_kills,
    kill_rules.host_ram_not_gpu,
    gpu_rules.failed_with_memory_free,
    ram_rules.driver_holds_memory,
    ram_rules.swapping,
    ram_rules.small_shm,
    gpu_rules.gpu_shared,
    allocator_settings.bad_allocator_setting,
    gpu_rules.gpu_unused,
    gpu_rules.unified_memory,
    ram_rules.virtual_size,
    ram_rules.page_cache_is_free,
)


def examine(machine: Machine) -> tuple[Finding, ...]:
    return tuple(finding for rule in _RULES if (finding := rule(machine)))


def with_refusal(message: Message, failure: GpuFailure) -> Machine:
    """The message's readings, with its failed allocation unless a printed limit explains that."""
    is_plain = message.topic in ("allocation", "outside-allocator") and message.backend != "tpu"
    if message.kind != "gpu_oom" or not is_plain or failure.allowed or message.machine.refusal:
        return message.machine
    may_have_fraction = message.origin == "pytorch" and "prints_fraction" not in message.extras
    refusal = Refusal(failure.requested, failure.free, failure.capacity, may_have_fraction)
    return replace(message.machine, refusal=refusal)
