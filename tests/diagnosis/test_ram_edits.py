"""A RAM remedy's code gives what the user's own did, on the real libraries."""

from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import psutil
import pytest
import scipy.sparse

from nbmem.diagnosis.oom.host import HostFacts, explain_ram
from nbmem.model.message import Array, Message
from nbmem.model.oom import Merge, Operand, Statement
from nbmem.model.readings import Ram
from nbmem.model.sizes import GIB, MIB

ROWS = 250_000  # three chunks


def edits_for(text, requested=None, array=None, merge=None, bound=None, **statement):
    message = Message("host_oom", "numpy", {"requested": requested} if requested else {})
    facts = HostFacts(
        replace(message, array=array),
        Ram(GIB, GIB, 2 * GIB),
        statement=Statement(text, **statement),
        merge=merge,
        bound=bound,
        packages=frozenset(["pyarrow"]),
    )
    return getattr(explain_ram(facts).findings[0].remedies[0], "edits", ())


def before_and_after(text, names, **facts):
    """Returns `result` as the user's code leaves it, and as the first remedy's does."""
    edits = edits_for(text, **facts)
    source = changed = "\n".join([text, *facts.get("later", ())])
    for edit in edits:
        changed = changed.replace(edit.old, edit.new) if edit.old else f"{edit.then}\n{changed}"
    assert changed != source
    scopes = [{"np": np, "pd": pd, "pl": pl, **names} for _ in range(2)]
    for code, scope in zip([source, changed], scopes, strict=True):
        exec(code, scope)
    return [scope["result"] for scope in scopes]


@pytest.fixture
def files(tmp_path, monkeypatch):
    """`late` has gaps only in the last chunk, which so gets another dtype than the first."""
    monkeypatch.chdir(tmp_path)
    n = pl.int_range(ROWS)
    table = pl.select(n=n, late=pl.when(n < ROWS - 5).then(n), kind=pl.format("k{}", n % 7))
    table.write_csv("t.csv")
    table.write_parquet("t.parquet")
    return tmp_path


@pytest.mark.parametrize(
    "reading",
    [
        "pd.read_csv('t.csv')",
        "pd.read_csv('t.csv', index_col='kind')",
        "pd.read_csv('t.csv', header=None, skiprows=1)",
        "pd.read_parquet('t.parquet', columns=['n', 'kind'])",
        "pd.concat([pd.read_parquet(name) for name in ['t.parquet'] * 2])",
        "pd.concat(pd.read_csv('t.csv', chunksize=90_000))",
    ],
)
def test_a_pandas_table_on_disk_has_the_same_cells(files, reading):
    opened = psutil.Process().num_fds()

    whole, mapped = before_and_after(f"result = {reading}", {}, calls=("read_csv",))

    assert all(isinstance(dtype, pd.ArrowDtype) for dtype in mapped.dtypes)
    assert list(mapped.index) == list(whole.index)
    pd.testing.assert_frame_equal(mapped.astype(whole.dtypes).set_axis(whole.index), whole)
    assert sorted(path.name for path in files.iterdir()) == ["t.csv", "t.parquet"]
    assert psutil.Process().num_fds() <= opened


@pytest.mark.parametrize(
    ("text", "later"),
    [
        ("result = pl.read_csv('t.csv')", ()),
        ("result = pl.scan_parquet('t.parquet').with_columns(m=pl.col('n') * 2).collect()", ()),
        ("df = pl.read_csv('t.csv')", ("result = df.group_by('kind').len().sort('kind')",)),
        ("df = pl.read_csv('t.csv')", ("df = df.filter(pl.col('n') < 9)", "result = df[:3]")),
        ("df = pl.read_csv('t.csv')", ("few = df.head(3)", "result = df[:3]")),
    ],
)
def test_a_polars_table_is_the_same(files, text, later):
    calls = ("collect" if "collect" in text else "read_csv",)

    whole, changed = before_and_after(text, {}, calls=calls, later=later)

    assert whole.equals(changed)


@pytest.mark.parametrize(
    ("library", "text"),
    [
        (pd, "result = a.merge(b, how='cross').query('x < y')"),
        (pl, "result = a.join(b, how='cross').filter(pl.col('x') < pl.col('y'))"),
    ],
)
def test_a_filtered_join_in_pieces_has_the_same_rows(library, text):
    tables = {"a": library.DataFrame({"x": range(300)}), "b": library.DataFrame({"y": range(50)})}
    sides = Operand("a", (300, 1)), Operand("b", (50, 1))
    merge = Merge(*sides, (), 300 * 50, is_cross=True, is_polars=library is pl)

    results = before_and_after(text, tables, merge=merge, bound=MIB // 4)

    assert len({tuple(sorted(zip(t["x"], t["y"], strict=True))) for t in results}) == 1


@pytest.mark.parametrize("query", ["x < @least", "x < y.mean()"])
def test_a_filter_that_pieces_would_change_is_left(query):
    merge = Merge(Operand("a", (300, 1)), Operand("b", (50, 1)), (), 300 * 50, is_cross=True)

    assert not edits_for(f"result = a.merge(b, how='cross').query({query!r})", merge=merge)


def test_the_occupied_periods_have_their_figures():
    times = pd.to_datetime(["2024-01-01 00:07:01", "2024-01-01 00:08:00", "2024-01-03 09:59:59"])
    names = {"s": pd.Series([1.0, 2.0, 4.0], times)}

    whole, few = before_and_after(
        "result = s.resample('5min').mean()", names, callees=("resample",)
    )

    assert few.to_dict() == whole.dropna().to_dict()


@pytest.mark.parametrize(
    ("text", "callee"),
    [
        ("result = tags.str.get_dummies(sep=',')", "get_dummies"),
        ("result = pd.DataFrame(counts.toarray(), columns=list('abc'))", "toarray"),
    ],
)
def test_a_sparse_frame_has_the_dense_ones_cells(text, callee):
    pytest.importorskip("sklearn")
    tags = pd.Series(["a,b", None, "", "c,a"], index=[5, 6, 7, 8])
    names = {"tags": tags, "counts": scipy.sparse.csr_matrix(np.eye(3))}

    dense, sparse = before_and_after(text, names, callees=(callee,))

    assert sparse.sparse.to_dense().to_dict() == dense.to_dict()


def test_predictions_in_pieces_are_the_same():
    linear = pytest.importorskip("sklearn.linear_model")
    X = np.random.default_rng(0).random((1234, 3))
    names = {"X": X, "model": linear.LogisticRegression().fit(X, X[:, 0] > 0.5)}
    facts = {"operands": (Operand("X", X.shape),), "callees": ("predict_proba",)}

    results = before_and_after(
        "result = model.predict_proba(X)[:, 1]", names, requested=GIB, **facts
    )

    np.testing.assert_allclose(*results)


def test_one_long_text_is_kept_whole():
    names, array = {"texts": ["a", "b" * 900]}, Array((10**6,), "<U900")

    wide, references = before_and_after("result = np.array(texts)", names, array=array)

    assert references.dtype == object
    assert references.tolist() == wide.tolist()


@pytest.mark.parametrize(
    ("text", "is_offered"),
    [("Z = embed(X)", True), ("X = embed(X)", False), ("df['z'] = embed(X)", False)],
)
def test_a_part_of_the_rows_never_takes_the_place_of_data(text, is_offered):
    facts = {"operands": (Operand("X", (20_000, 3)),), "calls": ("embed",)}

    assert bool(edits_for(text, 8 * 20_000**2, **facts)) == is_offered
