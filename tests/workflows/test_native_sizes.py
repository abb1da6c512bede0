"""Libraries that tell their sizes, checked against what deleting the object returns."""

import pytest

from tests.workflows.witness import returned_by, top

pytestmark = pytest.mark.workflows

OBJECTS = {
    "a ball tree": "from sklearn.neighbors import BallTree; x = BallTree(rows()[:, :30].copy())",
    "a DMatrix": "import xgboost; x = xgboost.DMatrix(rows(), np.ones(300_000))",
    "a QuantileDMatrix": "import xgboost; x = xgboost.QuantileDMatrix(np.tile(rows() > .5, 4))",
    "a quantised model": """
        import torch, warnings; warnings.simplefilter("ignore")
        layers = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(4)))
        x = torch.ao.quantization.quantize_dynamic(layers); del layers
    """,
    "a tensor that wraps its quantised data": """
        import torch
        class Int8(torch.Tensor):
            def __new__(cls, data):
                self = torch.Tensor._make_wrapper_subclass(cls, data.shape, dtype=torch.float32)
                self.packed = data
                return self
            @classmethod
            def __torch_dispatch__(cls, *arguments): raise AssertionError
        x = Int8(torch.ones(9000, 9000, dtype=torch.int8))
    """,
}


@pytest.mark.parametrize("name", OBJECTS)
@pytest.mark.sampled(every=4)
def test_its_size_is_known_though_it_was_made_before_nbmem_was_loaded(start_notebook, name):
    notebook = start_notebook(load=False)
    notebook.run("import numpy as np\ndef rows(): return np.random.rand(300_000, 50)")
    notebook.run(OBJECTS[name])
    notebook.run("%load_ext nbmem")

    holder = top(notebook)["x"]

    assert not holder["estimated"]
    assert holder["ram"] == pytest.approx(returned_by(notebook, "del x"), rel=0.2)


def test_each_duckdb_database_counts_once_and_is_not_disturbed(notebook):
    notebook.run("""
        import duckdb, threading
        make = "create table t as select range a, range b from range(4e6::int)"
        first, second = duckdb.connect().execute(make), duckdb.connect().execute(make)
        duckdb.sql(make)
        cursor = first.cursor().execute("select 42")
        def count():
            try: second.execute("select count(*) from range(1e12::bigint) where range % 7 = 0")
            except duckdb.InterruptException: pass
        busy = threading.Thread(target=count); busy.start()
    """)

    holders = top(notebook)

    assert notebook.evaluate("[busy.is_alive(), cursor.fetchone()[0]]") == [True, 42]
    notebook.run("second.interrupt(); busy.join()")
    sizes = [holders[name]["ram"] for name in ("first", "second", "duckdb.default_connection()")]
    assert sizes == pytest.approx([70e6] * 3, rel=0.25)
    assert holders["cursor"]["shared_with"] == "first"


def test_a_lazy_frame_that_scans_is_not_resolved(notebook):
    notebook.run("""
        import polars as pl
        from polars.io.plugins import register_io_source
        calls = []
        def schema(): calls.append(1); return {"a": pl.Int64}
        source = register_io_source(lambda *a: iter(()), schema=schema)
        joined = pl.DataFrame({"a": [1]}).lazy().join(source, on="a")
    """)

    top(notebook)

    assert notebook.evaluate("calls") == []


def test_pages_of_a_mapped_file_belong_to_the_data_set(notebook):
    notebook.run("""
        import datasets, pyarrow as pa
        with pa.ipc.new_stream("big.arrow", pa.schema([("text", pa.string())])) as writer:
            for _ in range(20): writer.write_table(pa.table({"text": ["a" * 10_000] * 1000}))
        ds = datasets.Dataset.from_file("big.arrow")
    """)
    assert not notebook.run("for i in range(0, len(ds), 100): batch = ds[i:i + 100]").text

    holder = top(notebook)["ds"]

    assert "which the OS can drop" in notebook.run("%nbmem top").text
    assert holder["mapped"] == pytest.approx(returned_by(notebook, "del ds"), rel=0.1)
