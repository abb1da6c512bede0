"""Calls of NumPy, pandas, Polars and scikit-learn that have a way of needing far less RAM."""

import re
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from nbmem.diagnosis.oom import estimator_edits, reading_edits, rewrites, table_edits
from nbmem.diagnosis.oom.setup import Setup
from nbmem.model.findings import Finding, Remedy
from nbmem.model.oom import Statement

_SAME = "the results stay the same"
_CHANGES = "changes the results"
_IN_A_FILE = "Keep the table in a file, which the OS reads in as needed."
_MAPPED = "slower; the columns are Arrow's, and a call that copies them still needs the RAM"


class _Call(NamedTuple):
    names: str
    """A pattern for a function that the statement calls, or a class whose method was running."""
    title: str
    remedy: str
    cost: str
    rewrite: Callable[[Setup, Statement, int], Setup | None]
    """It is given the RAM that is available."""
    package: str | None = None
    """What the new code needs, beyond the library that failed."""


def costly_call(
    statement: Statement, setup: Setup, available: int, packages: Collection[str] = ()
) -> Finding | None:
    """`packages` are those that remedies may import."""
    found = list(_matches(statement, setup, available, packages))
    if not found:
        return None
    return Finding("costly-call", found[0][0], (), tuple(r for _, r in found[:2]), "error")


def _matches(
    statement: Statement, setup: Setup, available: int, packages: Collection[str]
) -> Iterator[tuple[str, Remedy]]:
    # Polars and compiled code leave no frame, so the statement's own calls tell too.
    entered = [*statement.classes, *statement.callees]
    for call in _CALLS:
        is_read = call.names.startswith("read_")
        names = [*entered, *(statement.calls if is_read or not entered else ())]
        name = next((name for name in names if re.fullmatch(call.names, name)), None)
        is_possible = name and (call.package is None or call.package in packages)
        if is_possible and (changed := call.rewrite(setup, statement, available)):
            remedy = rewrites.draft(call.remedy, changed.edits, None, call.cost)
            yield call.title.format(f"`{name}`"), remedy


def _keywords(function: str, **keywords: object) -> Callable[[Setup, Statement, int], Setup | None]:
    return lambda setup, *_: setup.with_keywords(function, **keywords)


def _unless(
    word: str, function: str, **keywords: object
) -> Callable[[Setup, Statement, int], Setup | None]:
    """Sets the keywords in the failing statement, unless it has that word already."""
    return lambda setup, statement, _: setup.at(
        statement.text,
        lambda text: None if word in text else rewrites.with_keywords(text, function, keywords),
    )


_CALLS = (
    _Call(
        r"read_(csv|parquet|ipc|ndjson)",
        "{} loads the whole file before any of it is dropped",
        "Scan it, so that Polars reads only what the result needs.",
        "the results stay the same; a whole table stays a lazy frame",
        reading_edits.scanned,
    ),
    _Call(
        "crosstab|pivot|pivot_table|unstack",
        "{} makes a cell for every pair of row and column",
        "Keep only the pairs that occur, in a long table.",
        "the result has a row for each pair",
        table_edits.long_form,
    ),
    _Call(
        r"(DataFrame|Series)GroupBy",
        "Grouping by categories makes a row for every combination of them",
        "Keep only the combinations that occur.",
        "the empty groups go",
        lambda setup, statement, _: (
            setup.with_keywords("groupby", observed=True)
            if {"from_product", "cartesian_product", "_reindex_output", "_unob_index_and_ids"}
            & {*statement.callees}
            or "observed=False" in statement.text
            else None
        ),
    ),
    _Call(
        "resample",
        "{} makes a row for every period from the first time to the last",
        "Keep only the periods that have rows. Look for a wrong date, too.",
        "the empty periods go",
        table_edits.occupied_periods,
    ),
    _Call(
        "DBSCAN",
        "{} lists every row's neighbours within `eps` at once",
        "Let OPTICS find such clusters row by row. A smaller `eps` needs less, too.",
        "much slower; rows at a cluster's edge may differ",
        estimator_edits.as_optics,
    ),
    _Call(
        "pairwise_distances_chunked",
        "scikit-learn takes distances in chunks of 1 GiB",
        "Let it use smaller chunks.",
        _SAME,
        estimator_edits.in_smaller_chunks,
    ),
    _Call(
        "AgglomerativeClustering",
        "{} keeps the distance of every pair of rows",
        "Let it join only near neighbours.",
        _CHANGES,
        estimator_edits.with_connectivity,
    ),
    _Call(
        "SpectralClustering",
        "{} keeps the affinity of every pair of rows",
        "Use only near neighbours.",
        _CHANGES,
        _keywords("SpectralClustering", affinity='"nearest_neighbors"'),
    ),
    _Call(
        r"cosine_\w+|euclidean_distances|pairwise_distances",
        "{} makes a cell for every pair of rows",
        "Keep each row's 50 nearest, in a sparse matrix.",
        "the other pairs read as 0",
        estimator_edits.nearest_only,
    ),
    _Call(
        r"Kernel(PCA|Ridge)|GaussianProcess\w+|Isomap|AffinityPropagation|Label(Spreading|Propagation)",
        "{} makes a cell for every pair of rows",
        "Fit it on a sample of the rows.",
        _CHANGES,
        estimator_edits.fitted_on_sample,
    ),
    _Call(
        "corrcoef|cov",
        "NumPy's {} takes each row for a variable",
        "If the variables are the columns, say so.",
        "the result has a row for each column",
        table_edits.by_columns,
    ),
    _Call(
        "corr|cov",
        "{} makes a cell for every pair of columns",
        "Take only the columns that vary most.",
        "the other columns are left out",
        table_edits.most_varying,
    ),
    _Call(
        "svd",
        "{} makes a square factor as long as the longer side",
        "Leave out the part that multiplies zeros.",
        "that factor is no longer square",
        _unless("full_matrices", "svd", full_matrices=False),
    ),
    _Call(
        "PolynomialFeatures",
        "{} makes a column for every product of columns",
        "Use the second degree.",
        _CHANGES,
        estimator_edits.lower_degree,
    ),
    _Call(
        r"(RandomForest|ExtraTrees)\w+",
        "{} grows each tree until its leaves have one row",
        "Stop at leaves of 20 rows.",
        _CHANGES,
        _keywords(r"(RandomForest|ExtraTrees)\w+", min_samples_leaf=20),
    ),
    _Call(
        "read_csv",
        "{} loads the whole file before any of it is dropped",
        "Read it in chunks, and keep only what is wanted of each.",
        _SAME,
        reading_edits.in_chunks,
    ),
    _Call(
        "read_(parquet|feather)",
        "{} loads every column before any is dropped",
        "Name the columns to read.",
        _SAME,
        reading_edits.chosen_columns,
    ),
    _Call(
        r"read_\w+|concat",
        "{} needs room for the whole table, and more while it works",
        _IN_A_FILE,
        _MAPPED,
        reading_edits.on_disk,
        package="pyarrow",
    ),
    _Call(
        "read_csv",
        "{} gives every number 8 bytes, and needs about twice its result while it reads",
        "Read fractions as `float32`, and text that repeats as categories.",
        "7 digits of precision",
        reading_edits.narrower,
    ),
    _Call(
        "_interleave",
        "Making one array of a frame gives every column the widest dtype, or `object`",
        "Take its numbers, as `float32`.",
        "7 digits of precision; columns of text or dates are left out",
        table_edits.as_numbers,
    ),
    _Call(
        "to_pandas",
        "{} copies every column",
        "Let pandas share Polars' memory.",
        "the columns get Arrow's dtypes",
        _unless("use_pyarrow", "to_pandas", use_pyarrow_extension_array=True),
    ),
    _Call(
        "collect",
        "{} runs the whole query in memory",
        "Stream it.",
        _SAME,
        reading_edits.streamed,
    ),
    _Call(
        "collect",
        "{} needs room for the whole result",
        _IN_A_FILE,
        _MAPPED,
        reading_edits.collected_on_disk,
        package="pyarrow",
    ),
)
