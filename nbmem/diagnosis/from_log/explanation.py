"""From what a text reports to its explanation, for every family of wordings."""

from nbmem.diagnosis.doctor.account import pasted_divisions
from nbmem.diagnosis.doctor.rules import examine, with_refusal
from nbmem.diagnosis.from_log import gpu, host
from nbmem.diagnosis.gpu_causes.findings import cause_findings, failure_figures
from nbmem.diagnosis.gpu_causes.ranking import GpuFailure, divide, rank_causes
from nbmem.model.explanation import Cause, Explanation, Kind
from nbmem.model.findings import Finding
from nbmem.model.frameworks import FRAMEWORKS
from nbmem.model.message import Message, Topic
from nbmem.model.sizes import format_size

_PROGRAMS = {
    **{key: framework.name for key, framework in FRAMEWORKS.items()},
    "xgboost": "XGBoost",
    "onnxruntime": "ONNX Runtime",
    "vllm": "vLLM",
    "opencl": "OpenCL",
    "numpy": "NumPy",
    "pyarrow": "Arrow",
    "cpp": "C++",
    "pycuda": "PyCUDA",
    "tensorrt": "TensorRT",
    "duckdb": "DuckDB",
    "opencv": "OpenCV",
    "sklearn": "scikit-learn",
    "openblas": "OpenBLAS",
    **{name: name.upper() for name in ("xla", "rmm", "nccl", "cuda", "lsf", "pbs")},
    **{name: name for name in ("pandas", "joblib", "systemd", "llama.cpp")},
}
_EVENTS: dict[Kind, str] = {
    "gpu_oom": "the GPU ran out of memory",
    "host_oom": "RAM ran out",
    "oom_kill": "a process was killed for want of RAM",
    "shm_exhausted": "shared memory is full",
}
_REMARKS: dict[Topic, str] = {
    "only-a-warning": "It has a warning about memory, after which the program carries on.",
    "many-meanings": "`CL_OUT_OF_RESOURCES` may mean a full GPU, but also a work-group that is "
    "too large, or an access out of bounds. If a smaller input works, suspect memory.",
    "silent-death": "A process died, and the text does not say why. If memory was the reason, "
    "`%nbmem postmortem` or `dmesg | grep -i 'killed process'` on that machine will show it.",
}


def explain_message(message: Message) -> Explanation:
    failure = GpuFailure.from_message(message) if message.kind == "gpu_oom" else GpuFailure()
    # Only PyTorch prints enough for the arithmetic to be sure of.
    causes = rank_causes(failure) if message.origin == "pytorch" else ()
    machine = with_refusal(message, failure)
    findings = [*_of_the_event(message, failure, causes), *examine(machine)]
    if any(finding.code == "failed-with-memory-free" for finding in findings):
        findings = [finding for finding in findings if finding.code != "cause-not-in-text"]
    card = divide(failure) if message.origin == "pytorch" else None
    return Explanation(
        kind=message.kind,
        origin=message.origin,
        title=_title(message),
        facts=message.facts,
        causes=causes,
        findings=tuple(findings),
        figures=(*failure_figures(failure), *_figures(message, has_findings=bool(findings))),
        divisions=(*([card] if card else []), *pasted_divisions(machine)),
    )


def _of_the_event(
    message: Message, failure: GpuFailure, causes: tuple[Cause, ...]
) -> list[Finding]:
    if causes:
        primary, *rest = cause_findings(failure, causes)
        return [gpu.with_next_steps(primary), *rest]
    if message.kind == "gpu_oom":
        return [gpu.gpu_finding(message, failure)]
    finding = host.host_finding(message)
    return [finding] if finding else []


def _title(message: Message) -> str:
    if message.kind == "none":
        return "This text shows no memory error"
    if message.kind == "snapshot":
        return "These are readings; nothing in them failed"
    event = _EVENTS[message.kind]
    if message.kind == "gpu_oom":
        device = "TPU" if message.backend == "tpu" else "GPU"
        name = f"{device} {message.facts['device']}" if "device" in message.facts else None
        event = f"{name or 'the ' + device} ran out of memory"
    elif message.topic in ("sigkill", "worker-killed"):
        event = "a process was killed, probably for want of RAM"
    elif message.facts.get("victims", 1) > 1:
        event = f"{message.facts['victims']:,} processes were killed for want of RAM"
    return f"{_program(message)}: {event}"


def _program(message: Message) -> str:
    origin = message.origin or "the program"
    return _PROGRAMS.get(origin, origin.capitalize())


def _figures(message: Message, *, has_findings: bool) -> list[str]:
    figures = []
    if message.kind != "gpu_oom" and "requested" in message.facts:
        figures.append(f"Asked for {format_size(message.facts['requested'])}.")
    if message.array:
        figures.append(f"It was for shape `{message.array.shape}` of `{message.array.dtype}`.")
    if message.topic in _REMARKS:
        figures.append(_REMARKS[message.topic])
    elif message.kind == "none" and not has_findings:
        figures.append(
            "nbmem reads errors of GPU and array libraries, kill reports of Linux and of job "
            "schedulers, and the output of nvidia-smi, tegrastats, free, top, meminfo and slabinfo."
        )
    elif message.kind == "snapshot" and not has_findings:
        figures.append("They show no problem with memory.")
    for other in message.others:
        figures.append(f"The text also has this from {_program(other)}: {_EVENTS[other.kind]}.")
    return figures
