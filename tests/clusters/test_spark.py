"""A notebook on local PySpark, with the JVM's own figures as the witness."""

import time

import psutil
import pytest

from nbmem.model.sizes import MIB
from tests.rigs.notebook import wait_until
from tests.workflows.driver import Attempt, Failure

pytestmark = [pytest.mark.clusters, pytest.mark.xdist_group("spark")]

SESSION = """\
from pyspark.sql import SparkSession, functions as F
spark = (
    SparkSession.builder.master("local[1]")
    .config("spark.driver.memory", "800m")
    .config("spark.driver.maxResultSize", "1m")
    .config("spark.driver.host", "127.0.0.1")
    .config("spark.ui.enabled", "false")
    .config("spark.ui.showConsoleProgress", "false")
    .getOrCreate()
)"""
CACHE = "df = spark.range(6 * 10**6).select(F.rand().alias('a')).cache(); df.count();"
STORED = "sum(i.memSize() + i.diskSize() for i in spark._jsc.sc().getRDDStorageInfo())"
JOBS = "len(spark.sparkContext.statusTracker().getJobIdsForGroup())"


@pytest.fixture
def notebook(start_notebook):
    notebook = start_notebook(env={"SPARK_LOCAL_IP": "127.0.0.1"})
    yield notebook
    if notebook.manager.is_alive():
        for child in psutil.Process(notebook.pid).children(recursive=True):
            child.kill()


def holders(notebook):
    return {h["name"]: h for h in notebook.evaluate("[h.to_dict() for h in nbmem.top()]")}


def jvm(notebook):
    return psutil.Process(notebook.evaluate("spark.sparkContext._gateway.proc.pid"))


def test_caches_are_named_measured_and_released_until_the_jvm_dies(notebook, flags):
    assert "with workers" not in notebook.run(SESSION).text
    [grew] = flags(notebook, CACHE)
    stored, jobs = notebook.evaluate(STORED), notebook.evaluate(JOBS)

    assert grew["title"].endswith("MiB on the Spark cluster: `df`")
    assert notebook.last_record()["clusters"][0]["after"] == pytest.approx(stored, rel=0.05)
    notebook.run("same = df; lazy = spark.range(10**6).repartition(3).cache()")
    listed = holders(notebook)
    assert sum(holder["cluster"] for holder in listed.values()) == stored > 40 * MIB
    assert "spark" not in listed
    assert notebook.evaluate(JOBS) == jobs

    assert notebook.evaluate("nbmem.free('same').cluster") == 0
    assert notebook.evaluate("nbmem.free('df').cluster") == pytest.approx(stored, rel=0.05)
    assert wait_until(lambda: notebook.evaluate(STORED) == 0)

    notebook.run(CACHE)
    notebook.run(CACHE)
    notebook.run("spark.sql('cache table draws as select xxhash64(id) from range(2000000)');")
    unowned = [holder for holder in holders(notebook).values() if holder["kind"] == "other"]
    assert len(unowned) == 2
    for holder in unowned:
        notebook.run(holder["remedy"]["code"])
    assert wait_until(lambda: notebook.evaluate(STORED) == holders(notebook)["df"]["cluster"])

    (process := jvm(notebook)).suspend()
    cells = [notebook.run("y = 1") for _ in range(3)]
    assert notebook.last_record()["clusters"][0]["after"] is None
    time.sleep(1.1)  # until Py4J's finalizer, which wakes each second, waits for the JVM too
    process.kill()
    cells += [notebook.run("import time; time.sleep(0.6)")]
    assert "does not answer" in notebook.run("%nbmem top").text
    assert not any(cell.printed or cell.text for cell in cells)


@pytest.mark.parametrize(
    ("failing", "setting", "value"),
    [
        pytest.param(
            "rows = spark.range(300_000).select(F.rand()).collect()",
            "maxResultSize",
            "1m",
            marks=pytest.mark.exhaustive,
        ),
        (
            "spark.range(1).select(F.length(F.expr('repeat(string(id), 900000000)'))).first();",
            "memory",
            "800m",
        ),
    ],
    ids=["maxResultSize", "heap"],
)
@pytest.mark.exhaustive
def test_the_card_gives_the_setting_and_its_edit_cures_after_a_restart(
    notebook, failing, setting, value
):
    attempt = Attempt(notebook, Failure("spark-memory", f"{SESSION}\n# %%\n{failing}"))

    finding, card = attempt.first_finding(), " ".join(attempt.runs[-1].text.split())
    assert finding["code"] == "spark-memory"
    assert f"`spark.driver.{setting}` is {value}" in card
    assert "before the session starts" in card
    assert ("driver ran out of memory" in card) == (setting == "memory")

    notebook.restart(now=True)
    assert attempt.apply(finding["remedies"][0]).ok
