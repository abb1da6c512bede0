"""Programs that run others and kill them, or see them killed: from a shell to Kubernetes."""

from dataclasses import replace
from functools import partial

from nbmem.log_parsers.signs import Scene, Sign, Weight
from nbmem.log_parsers.wording import Wording, to_bytes
from nbmem.model.message import Message
from nbmem.model.sizes import KIB

_POD_LIMIT = Wording(
    "Limits: <cpu: {cpu:word}|> <ephemeral-storage: {disk:word}|> memory: {allowed:bytes}"
)
_USE = Wording("was using {size:bytes}")
_BARE_REQUEST = Wording("--mem<-per-cpu|-per-gpu|>={size:n}<$| --| #>")
# Other reasons for a SIGKILL, as their letters.
_NOT_MEMORY = (
    *("oomkilledfalse", "livenessprobefailed", "failedliveness", "resourceephemeral"),
    *("duetotimelimit", "duetopreemption", "scancel", "deadlineexceeded"),
)


def _printed(message: Message, scene: Scene, base: int = 1024, bare_unit: int = 1) -> Message:
    """Read the sizes again, in this program's units."""
    names = message.facts.keys() & {"process_used", "allowed"}
    sizes = {name: to_bytes(scene.words[name], base, bare_unit) or 0 for name in names}
    return replace(message, facts=message.facts | sizes)


def _decimal(message: Message, scene: Scene) -> Message:
    return _printed(message, scene, base=1000)


def _kibibytes(message: Message, scene: Scene) -> Message:
    return _printed(message, scene, bare_unit=KIB)


def _for_want_of_memory(message: Message, scene: Scene) -> Message | None:
    return None if scene.mentions(*_NOT_MEMORY) else message


def _container(message: Message, scene: Scene) -> Message | None:
    state = scene.after.letters[:20]
    if b"oomkilledfalse" in state:
        return None
    if b"oomkilledtrue" in state:
        return replace(message, origin="docker")
    limit = _POD_LIMIT.first(scene.after) or _POD_LIMIT.last(scene.before)
    allowed = limit and to_bytes(limit.words["allowed"], base=1000)
    return replace(message, facts={"allowed": allowed}) if allowed else message


def _largest_container(message: Message, scene: Scene) -> Message:
    uses = [to_bytes(found.words["size"], base=1000) or 0 for found in _USE.find(scene.after)]
    return replace(message, facts={"process_used": max(uses)}) if uses else message


def _with_request(message: Message, scene: Scene) -> Message:
    """Slurm takes `--mem=32` for megabytes."""
    if found := _BARE_REQUEST.last(scene.before) or _BARE_REQUEST.first(scene.after):
        return replace(message, extras={"bare_request": found.figures["size"]})
    return message


def _budget(message: Message, scene: Scene) -> Message:
    if message.extras.get("percent") == 0:
        return Message("none", "dask", topic="zero-budget")
    return message


def _crashed(message: Message, scene: Scene) -> Message | None:
    return None if b"sigkill" in scene.after.letters[:200] else message


def _status_137(message: Message, scene: Scene) -> Message | None:
    if "more_digits" in scene.words:
        return None
    if scene.mentions("commandterminated", "restartcount", "kubectl", "laststate"):
        message = _container(replace(message, origin="kubernetes"), scene) or message
    elif scene.mentions("docker", "container"):
        message = replace(message, origin="docker")
    return _for_want_of_memory(message, scene)


def _from_srun(message: Message, scene: Scene) -> Message | None:
    return message if b"srun" in scene.lead(100).letters else None


def _one_worker(message: Message, scene: Scene) -> Message:
    if message.facts.get("victims", 1) == 1:
        return message
    return replace(
        message, facts={n: v for n, v in message.facts.items() if n not in ("pid", "process_used")}
    )


def _some_killed(message: Message, scene: Scene) -> Message | None:
    return message if message.facts.get("victims") else None


def _node_is_full(message: Message, scene: Scene) -> Message:
    """`11.8 / 12.3 GB` has one unit for both."""
    used, _, total = scene.words["both"].strip("( \n").partition("/")
    sizes = {"ram_used": to_bytes(used + "GB"), "ram_total": to_bytes(total + "GB")}
    return replace(message, facts={name: size for name, size in sizes.items() if size})


_DASK_FIGURES = ("Process memory: {process_used}", "Worker memory limit: {allowed}")

_job_limit = partial(Sign, "oom_kill", topic="job-limit")
_container_limit = partial(Sign, "oom_kill", topic="container-limit")
_ray_kill = partial(Sign, "oom_kill", "ray", topic="node-threshold")
_dask_warning = partial(Sign, "snapshot", "dask", topic="worker-budget", refine=_decimal)
_shell_kill = partial(Sign, "oom_kill", "linux", topic="sigkill", weight=Weight.HINT)
_pool_kill = partial(Sign, "oom_kill", weight=Weight.LANGUAGE)

_POOLS = (
    _pool_kill("joblib", "exit codes of the workers are ... SIGKILL(-9)", topic="worker-killed"),
    Sign("none", "joblib", "was unexpectedly terminated", topic="silent-death"),
    Sign(
        "none",
        "joblib",
        "exit codes of the workers are ... SIG<SEGV|ABRT|BUS|ILL|FPE>",
        topic="crash",
        refine=_crashed,
    ),
    Sign("none", "python", "<~|{process:n} >Segmentation fault!", topic="crash"),
    Sign("none", "datasets", "One of the subprocesses has abruptly died", topic="silent-death"),
    _pool_kill("dask", "Worker process {pid:n} was killed by signal 9", topic="sigkill"),
    Sign("none", "dask", "KilledWorker!", topic="silent-death"),
    Sign("none", "python", "process pool was terminated abruptly", topic="silent-death"),
    Sign(
        "oom_kill",
        "dask",
        "<(pid={pid:n}) |>exceeded {percent:n}% memory budget",
        topic="worker-budget",
        refine=_budget,
    ),
    _dask_warning("Worker is at {percent:n}% memory usage", *_DASK_FIGURES),
    _dask_warning("memory use is high<. This may| but worker>", *_DASK_FIGURES),
    _ray_kill(
        "<{victims:n} worker(s) were |>killed due to the node running low on memory",
        "pid={pid:n}, <actual |>memory used={process_used}",
        "was {ram_used} <used|> / {ram_total}",
        refine=_one_worker,
    ),
    _ray_kill(
        "{victims:n} Workers (tasks / actors) killed due to memory pressure", refine=_some_killed
    ),
    _ray_kill("% of the memory on node ... is used {both:text} GB", refine=_node_is_full),
    Sign("shm_exhausted", "ray", "ObjectStoreFullError!"),
)

_SCHEDULERS = (
    _job_limit("slurm", "Detected {events:n} oom<-|_>kill event", refine=_with_request),
    _job_limit("slurm", "<task|tasks> {first:n}<-{last:n}|>: Out Of Memory", refine=_from_srun),
    _job_limit(
        "slurm",
        "exceeded <virtual |>memory limit ({process_used:n} ; {allowed:n}), being killed",
        refine=_kibibytes,
    ),
    _job_limit("slurm", "Exceeded <job|step> memory limit", refine=_with_request),
    _job_limit("slurm", "State: OUT_OF_MEMORY"),
    _job_limit("slurm", "OUT_OF_ME<MORY|> 0:125"),
    _job_limit("lsf", "TERM_MEMLIMIT"),
    _job_limit("pbs", "job killed: <v|>mem {process_used} exceeded limit {allowed}"),
    _container_limit(
        "kubernetes", "<reason: |status |was |got |been |~>OOMKilled", refine=_container
    ),
    Sign(
        "oom_kill",
        "kubernetes",
        "The node was low on resource: memory",
        topic="evicted",
        refine=_largest_container,
    ),
    _container_limit("systemd", "<Failed with result|Result:> oom-kill"),
    _container_limit("systemd", "has been killed by the OOM killer"),
    Sign("oom_kill", "systemd", "systemd-oomd killed", topic="node-threshold"),
    Sign(
        "none", "kubernetes", "nodes are available: ... Insufficient memory", topic="unschedulable"
    ),
    Sign("none", "slurm", "Memory specification can not be satisfied", topic="unschedulable"),
)

_SHELLS = (
    *(
        _shell_kill(wording, refine=_for_want_of_memory)
        for wording in (
            "<^|it/s]|s/it]|/step]>Killed<: 9|> $",
            "line {line:n}: {pid:n} Killed",
            "zsh: killed",
            "died with Signals.SIGKILL",
        )
    ),
    _shell_kill("exit<ed with|ed|> <code|status|> 137<{more_digits:n}|>", refine=_status_137),
)

PARSERS = (*_POOLS, *_SCHEDULERS, *_SHELLS)
