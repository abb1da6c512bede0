"""Edits that promise the same figures give them, on the real libraries."""

import numpy as np
import pandas as pd
import pytest

from nbmem.diagnosis.oom.all_pairs import reduced_pairs
from nbmem.diagnosis.oom.clusters import Chunked, explain_failure
from nbmem.diagnosis.oom.costly_calls import costly_call
from nbmem.diagnosis.oom.setup import Setup
from nbmem.model.clusters import ClusterFailure
from nbmem.model.oom import Operand, Statement
from nbmem.model.sizes import GIB

A, C = np.random.default_rng(0).random((2, 250, 4))


def result_of(code, **names):
    exec(code, names)
    return names["result"]


def in_chunks(text):
    statement = Statement(text, (Operand("a", A.shape), Operand("c", C.shape)))
    finding = reduced_pairs(statement, 250 * 250 * 8, 250 * 250 * 8, is_tensor="dim" in text)
    return finding and finding.remedies[0].edits[0].new


@pytest.mark.parametrize(
    "text",
    [
        "result = (a @ a.T).argmax(axis=1)",
        "result = np.sum(np.dot(a, c.T), -1)",
        "result = np.sqrt(((a[:, None, :] - c[None, :, :]) ** 2).sum(axis=-1)).argmin(1)",
        "result = np.linalg.norm(a[:, np.newaxis] - a, axis=2)",
        "result = (a @ c.T).topk(3, dim=1).indices.cpu()",
        "result = torch.topk(a @ a.T, k=3, dim=-1).values",
        "_, result = torch.cdist(c, a).min(dim=1)",
    ],
)
def test_pairs_reduced_in_chunks_are_the_same(text):
    names = {"np": np, "a": A, "c": C}
    if "dim" in text:
        torch = pytest.importorskip("torch")
        names = {"torch": torch, "a": torch.tensor(A), "c": torch.tensor(C)}

    assert "i + 30" in in_chunks(text)
    np.testing.assert_allclose(result_of(in_chunks(text), **names), result_of(text, **names))


@pytest.mark.parametrize(
    "text",
    [
        "result = a @ c.T",
        "result = (a @ c.T).sum()",
        "result = (a[:, None] - c).sum(axis=-1).min(axis=0)",
        "result = (a[:, None] - c).sum(axis=-1).T",
        "result = (a[:, None] - a.mean()).sum(axis=-1)",
        "result = scale((a[:, None] - c).sum(axis=-1), axis=1)",
        "result = (a @ c.T).argmax(axis=0)",
        "result = (a @ c.T - np.eye(250)).argmax(axis=1)",
        "result = (a @ c.T).topk(3, dim=1)",
    ],
)
def test_pairs_that_chunks_would_change_are_left(text):
    assert in_chunks(text) is None


@pytest.mark.parametrize(
    "call",
    [
        "pd.crosstab(df.user, df['item'])",
        "pd.pivot_table(df, 'stars', 'user', 'item', aggfunc='sum')",
        "df.pivot(index=['user'], columns='item', values='stars')",
        "df.groupby(['user', 'item']).stars.mean().unstack(fill_value=0)",
    ],
)
def test_a_long_table_has_the_wide_ones_cells(call):
    df = pd.DataFrame({"user": [1, 1, 2, 3], "item": list("abac"), "stars": [5.0, 3.0, 4.0, 1.0]})
    text = f"result = {call}"
    statement = Statement(text, callees=("unstack",))
    [edit] = costly_call(statement, Setup.of([text]), GIB).remedies[0].edits

    wide = result_of(text, pd=pd, df=df).stack()
    assert result_of(edit.new, pd=pd, df=df).to_dict() == wide[wide > 0].to_dict()


def test_chunks_leave_the_users_own_index_alone():
    text, names = (
        "result = (a @ keys[i].T).argmax(axis=1)",
        {"np": np, "a": A, "keys": [A, C], "i": 1},
    )

    np.testing.assert_equal(result_of(in_chunks(text), **names), result_of(text, **names))


def test_a_fit_is_sampled_only_if_all_its_data_can_be():
    def finding(text):
        statement = Statement(text, (Operand("X", (50_000, 4)),), classes=("KernelRidge",))
        return costly_call(statement, Setup.of([text]), GIB)

    assert finding("model.fit(X, y)")
    assert finding("model.fit(X, y=y)") is None


def test_every_array_with_large_chunks_is_cut():
    failure = ClusterFailure(kind="dask", sort="worker", is_confirmed=True, limit=GIB, threads=1)
    setup = Setup.of(["(x + y).sum().compute()", "y = da.from_zarr(b)", "x = da.from_zarr(a)"])
    arrays = dict.fromkeys("xy", Chunked((50_000, 5000), 8))

    edits = explain_failure(failure, setup, arrays).findings[0].remedies[0].edits

    assert sorted(edit.then.partition("(")[0] for edit in edits) == [
        "x = x.rechunk",
        "y = y.rechunk",
    ]
