"""PySpark, asked through its own gateway to the JVM. No call here starts a job."""

import contextlib
import logging
import re
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from nbmem.clusters import Effort
from nbmem.model.clusters import Cluster, ClusterFailure, ClusterWorker, Stored
from nbmem.model.sizes import parse_size

_SETTINGS = (
    "spark.driver.memory",
    "spark.executor.memory",
    "spark.executor.memoryOverhead",
    "spark.driver.maxResultSize",
)
_EXECUTOR = re.compile(r"(\S+) -> \((\d+),(\d+)\)")
_TABLE = "In-memory table "
_OUT_OF_MEMORY_EXIT = 52
_EXIT_SECONDS = 1.5
_MOST_CAUSES = 8


class Spark:
    def __init__(self) -> None:
        self._settings: dict[str, str | None] = {}
        """Kept, since they are wanted most when the JVM has died."""
        self._frames: dict[int, Any] = {}
        """The JVM's frames that `sizes` met, by their caches. Spark keeps their plans anyway."""
        self._settings_of = ""
        self._master = ""
        self._has_filter = False

    def known(self) -> list[Cluster]:
        context = _context()
        return [Cluster(kind="spark", name=context.master)] if context else []

    def local_pids(self) -> set[int]:
        process = _process()
        return {process.pid} if process and process.returncode is None else set()

    def key_of(self, handle: object) -> object | None:
        if type(handle).__module__.startswith("pyspark."):
            stored = vars(handle)
            if (frame := stored.get("_jdf")) is not None:
                return "frame", frame
            if (rdd := stored.get("_jrdd", stored.get("_jrdd_val"))) is not None:
                return "rdd", rdd
        return None

    def read(self, effort: Effort) -> list[Cluster]:
        with self._asking() as context:
            if context:
                self._read_settings(context)
                return [_total(context, effort)]
        return self.known()

    def sizes(self, keys: Sequence[Any]) -> list[Stored | None]:
        caches = {cache.identity: cache for cache in self.caches()}
        found: list[Stored | None] = [None] * len(keys)
        self._frames = {number: self._frames[number] for number in caches.keys() & self._frames}
        for position, (sort, java) in enumerate(keys if caches else ()):
            with self._asking() as context:
                if context:
                    number = java.id() if sort == "rdd" else _cache_id(java)
                    found[position] = caches.get(number)
                    if sort == "frame" and number in caches:
                        self._frames[number] = java
        return found

    def caches(self) -> list[Stored]:
        with self._asking() as context:
            if context:
                return [_stored(info) for info in context._jsc.sc().getRDDStorageInfo()]
        return []

    def release(self, caches: Sequence[Stored]) -> None:
        """A frame is unpersisted itself, or Spark would take its plan as cached for ever."""
        for cache in caches:
            with self._asking() as context:
                frame = self._frames.pop(cache.identity, None)
                if context and frame is not None:
                    frame.unpersist(True)
                elif context:
                    context._jsc.getPersistentRDDs()[cache.identity].unpersist(True)

    def failure(self, error: BaseException, may_block: bool) -> ClusterFailure | None:
        if not _is_from_the_jvm(error):
            return None
        text = " ".join(str(vars(error).get(name) or "") for name in ("_desc", "_stackTrace"))
        if may_block and (java := vars(error).get("java_exception")) is not None:
            with self._asking(needs_context=False) as is_alive:
                text = "\n".join(_messages(java)) if is_alive else ""
        status = _exit_status(_EXIT_SECONDS if may_block and not text.strip() else 0)
        return self._classify(text, status)

    def _classify(self, text: str, status: int | None) -> ClusterFailure | None:
        size = re.search(r"\(([\d.]+ \w+)\) is bigger than spark.driver.maxResultSize", text)
        is_heap = re.search(r"OutOfMemoryError|Not enough memory to build and broadcast", text)
        is_on_executor = re.search(r"\bexecutor (?!driver)\w+(\)| exited)", text)
        sort: Any
        if size:
            sort, setting = "result", "spark.driver.maxResultSize"
        elif is_on_executor and re.search(r"OOMKilled|exceeding.{0,20}memory limit|code 137", text):
            sort, setting = "overhead", "spark.executor.memoryOverhead"
        elif is_on_executor and (is_heap or f"code {_OUT_OF_MEMORY_EXIT}" in text):
            sort, setting = "executor", "spark.executor.memory"
        elif is_heap or status == _OUT_OF_MEMORY_EXIT:
            sort, setting = "driver", "spark.driver.memory"
        else:
            return None
        return ClusterFailure(
            kind="spark",
            sort=sort,
            size=parse_size(size[1]).of(0) if size else None,
            setting=setting,
            value=self._settings.get(setting),
            is_local=bool(re.fullmatch(r"local(\[.*)?", self._master)),
            has_ended=status is not None,
        )

    def _read_settings(self, context: Any) -> None:
        if self._settings_of != (identity := context._jsc._target_id + str(id(context))):
            settings = context._jsc.sc().conf()
            self._settings = {name: settings.get(name, None) for name in _SETTINGS}
            self._settings_of, self._master = identity, context.master

    @contextlib.contextmanager
    def _asking(self, needs_context: bool = True) -> Iterator[Any]:
        """Yields nothing if the JVM has ended, and swallows the errors of one that is ending."""
        if not self._has_filter:
            # Py4J logs a lost connection to the root logger, and so into the user's cell.
            own, self._has_filter = threading.current_thread().name, True
            logging.getLogger().addFilter(
                lambda record: record.threadName != own and not _is_finalizer_thread()
            )
        with contextlib.suppress(OSError, AttributeError, sys.modules["py4j.protocol"].Py4JError):
            yield _exit_status(0) is None and (_context() if needs_context else True)


def _is_finalizer_thread() -> bool:
    """Py4J releases the objects that our questions made on a thread of its own."""
    return type(threading.current_thread()).__module__ == "py4j.clientserver"


def _context_class() -> Any:
    modules = (sys.modules.get(name) for name in ("pyspark.core.context", "pyspark.context"))
    return next((vars(m)["SparkContext"] for m in modules if m and "SparkContext" in vars(m)), None)


def _context() -> Any:
    context = getattr(_context_class(), "_active_spark_context", None)
    return context if getattr(context, "_jsc", None) is not None else None


def _process() -> Any:
    """Returns the JVM, unless something else started it."""
    return getattr(getattr(_context_class(), "_gateway", None), "proc", None)


def _exit_status(patience: float) -> int | None:
    with contextlib.suppress(subprocess.TimeoutExpired):
        if process := _process():
            return int(process.wait(patience))
    return None


def _total(context: Any, effort: Effort) -> Cluster:
    """All executors come as one text, since each call to the JVM costs a round trip."""
    inner = context._jsc.sc()
    executors = [
        ClusterWorker(name, int(most) - int(left), int(most))
        for name, most, left in _EXECUTOR.findall(inner.getExecutorMemoryStatus().mkString(" "))
    ]
    used, spilled = sum(executor.used for executor in executors), None
    if effort == "detail":
        spilled = sum(info.diskSize() for info in inner.getRDDStorageInfo())
    return Cluster(
        kind="spark",
        name=context.master,
        used=used,
        limit=sum(executor.limit or 0 for executor in executors) or None,
        managed=used,
        spilled=spilled,
        stored=used + (spilled or 0),
        workers=len(executors),
        fullest=max(executors, key=lambda executor: executor.share, default=None),
    )


def _stored(info: Any) -> Stored:
    name, size = info.name(), info.memSize() + info.diskSize()
    if name.startswith(_TABLE):
        return Stored(info.id(), size, name.removeprefix(_TABLE), "table")
    # A frame's cache is named by its plan, which has several lines.
    return Stored(info.id(), size, name, "frame" if "\n" in name or "(" in name else "rdd")


def _cache_id(frame: Any) -> int:
    """Reads the private field, because its getter builds the cache, which may start jobs."""
    entry = frame.sparkSession().sharedState().cacheManager().lookupCachedData(frame)
    if entry.isEmpty():
        return -1
    builder = entry.get().cachedRepresentation().cacheBuilder()
    for field in builder.getClass().getDeclaredFields():
        if field.getName().endswith("_cachedColumnBuffers"):
            field.setAccessible(True)
            return -1 if (buffers := field.get(builder)) is None else int(buffers.id())
    return -1


def _is_from_the_jvm(error: BaseException) -> bool:
    """Once the JVM is gone, Py4J lets the socket's own error through."""
    entry, module = error.__traceback__, type(error).__module__
    while entry and isinstance(error, ConnectionError):
        module, entry = entry.tb_frame.f_globals.get("__name__", ""), entry.tb_next
    return module.startswith(("py4j.", "pyspark."))


def _messages(java: Any) -> Iterator[str]:
    for _ in range(_MOST_CAUSES):
        if java is not None:
            yield java.toString()
            java = java.getCause()


ENGINE = Spark
