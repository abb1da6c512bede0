"""Calls of pandas, Polars and scikit-learn that have a way of needing far less RAM."""

import ast
import re
from collections.abc import Callable
from typing import NamedTuple

from nbmem.diagnosis.oom import rewrites
from nbmem.diagnosis.oom.setup import Setup
from nbmem.model.findings import Finding
from nbmem.model.oom import Statement
from nbmem.model.sizes import MIB

_SAME = "the results stay the same"
_CHANGES = "changes the results"
_NEIGHBOURS = "from sklearn.neighbors import kneighbors_graph"


class _Call(NamedTuple):
    names: str
    """A pattern for a function that the statement calls, or a class whose method was running."""
    title: str
    remedy: str
    cost: str
    rewrite: Callable[[Setup, Statement, int], Setup | None]
    """It is given the RAM that is available."""


def costly_call(statement: Statement, setup: Setup, available: int) -> Finding | None:
    entered = [*statement.classes, *statement.callees]
    for call in _CALLS:
        # Polars and compiled code leave no frame, so then the statement's own calls tell.
        names = [
            *entered,
            *(statement.calls if call.names.startswith("read_") or not entered else ()),
        ]
        name = next((name for name in names if re.fullmatch(call.names, name)), None)
        if name and (changed := call.rewrite(setup, statement, available)):
            remedy = rewrites.draft(call.remedy, changed.edits, None, call.cost)
            return Finding("costly-call", call.title.format(f"`{name}`"), (), (remedy,), "error")
    return None


def _keywords(function: str, **keywords: object) -> Callable[[Setup, Statement, int], Setup | None]:
    return lambda setup, *_: setup.with_keywords(function, **keywords)


def _in_smaller_chunks(setup: Setup, statement: Statement, available: int) -> Setup:
    size = max(8, min(256, available // MIB // 8))
    return setup.before(f"import sklearn\nsklearn.set_config(working_memory={size})")


def _with_connectivity(setup: Setup, statement: Statement, available: int) -> Setup | None:
    graph = "lambda X: kneighbors_graph(X, 10)"
    changed = setup.with_keywords("AgglomerativeClustering", connectivity=graph)
    return changed and changed.before(_NEIGHBOURS)


def _nearest_only(setup: Setup, statement: Statement, available: int) -> Setup | None:
    names = r"cosine_similarity|cosine_distances|euclidean_distances|pairwise_distances"
    call = rewrites.call_of(statement.text, names)
    if not call or len({*map(ast.unparse, call.args)}) != 1:
        return None
    name, data = rewrites.last_name(call.func), ast.unparse(call.args[0])
    given = [ast.unparse(keyword.value) for keyword in call.keywords if keyword.arg == "metric"]
    metric = given[0] if given else '"cosine"' if "cosine" in name else '"euclidean"'
    graph = f'kneighbors_graph({data}, 50, mode="distance", metric={metric})'
    if name == "cosine_similarity":
        graph = f"(lambda near: near.sign() - near)({graph})"
    changed = setup.at(
        statement.text, lambda t: rewrites.with_call_replaced(t, names, lambda _: graph)
    )
    return changed and _in_smaller_chunks(changed.before(_NEIGHBOURS), statement, available)


def _lower_degree(setup: Setup, statement: Statement, available: int) -> Setup | None:
    def rewrite(text: str) -> str | None:
        call = rewrites.call_of(text, "PolynomialFeatures")
        degrees = (
            [*call.args[:1], *(k.value for k in call.keywords if k.arg == "degree")] if call else []
        )
        degree = getattr(degrees[0], "value", 0) if degrees else 0
        if type(degree) is not int or degree < 3:
            return None
        return rewrites.with_numbers(text, _degree_of, degree, 2)

    return setup.changed(rewrite)


def _degree_of(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.Call) and rewrites.last_name(node.func) == "PolynomialFeatures":
        return [*node.args[:1], *(k.value for k in node.keywords if k.arg == "degree")]
    return []


def _long_form(setup: Setup, statement: Statement, available: int) -> Setup | None:
    call = rewrites.call_of(statement.text, "pivot|pivot_table")
    given = {keyword.arg: ast.unparse(keyword.value) for keyword in call.keywords} if call else {}
    if not call or call.args or not {"index", "columns", "values"} <= given.keys():
        return None
    keys = [given[name].strip("[]") for name in ("index", "columns")]
    table, how = ast.unparse(call.func).rpartition(".")[0], given.get("aggfunc", "'mean'")
    new = f"{table}.groupby([{', '.join(keys)}], observed=True)[{given['values']}].agg({how})"
    return setup.at(
        statement.text, lambda text: rewrites.with_call_replaced(text, r"pivot\w*", lambda _: new)
    )


def _scanned(setup: Setup, statement: Statement, available: int) -> Setup | None:
    """Only a chain that ends in a lazy frame's own method can be made lazy."""
    tree = rewrites.parse(statement.text)
    lazy = ("filter", "select", "agg", "head", "unique", "drop", "with_columns", "sort", "len")
    if not isinstance(tree, ast.Assign) or not isinstance(tree.value, ast.Call):
        return None
    text, count = re.subn(r"\b(pl|polars)\.read_(\w+)\(", r"\1.scan_\2(", statement.text)
    is_reduced = re.search(r"\.(filter|select|agg|head|unique|len)\(", text)
    if not count or not is_reduced or rewrites.last_name(tree.value.func) not in lazy:
        return None
    return setup.at(statement.text, lambda _: f'{text}.collect(engine="streaming")')


def _in_chunks(setup: Setup, statement: Statement, available: int) -> Setup | None:
    """Only a choice of columns or rows gives the same, chunk by chunk."""
    tree, call = rewrites.parse(statement.text), _pandas_reader(statement)
    match tree:
        case ast.Assign(
            value=(
                ast.Subscript(inner, ast.List())
                | ast.Call(ast.Attribute(inner, "query" | "dropna"))
            ) as chosen
        ) if call and ast.dump(inner) == ast.dump(call):
            reading, module = ast.unparse(call), ast.unparse(call.func).partition(".")[0]
            chunks = rewrites.with_keywords(reading, "read_csv", {"chunksize": "100_000"})
            each = ast.unparse(chosen).replace(reading, "chunk")
            new = f"{ast.unparse(tree.targets[0])} = {module}.concat({each} for chunk in {chunks})"
            return setup.at(statement.text, lambda _: new)
    return None


def _narrower(setup: Setup, statement: Statement, available: int) -> Setup | None:
    if not (call := _pandas_reader(statement)) or "dtype=" in statement.text:
        return None
    head = rewrites.with_keywords(ast.unparse(call), "read_csv", {"nrows": 1000})
    lines = (
        f"head = {head}\n"
        'dtypes = {name: "float32" for name in head.select_dtypes("float")}\n'
        'texts = head.select_dtypes(exclude=["number", "bool", "datetime"])\n'
        'dtypes |= {name: "category" for name in texts if head[name].nunique() < 500}\n'
    )
    narrow = rewrites.with_keywords(statement.text, "read_csv", {"dtype": "dtypes"})
    return setup.at(statement.text, lambda _: f"{lines}{narrow}")


def _pandas_reader(statement: Statement) -> ast.Call | None:
    call = rewrites.call_of(statement.text, "read_csv")
    is_pandas = call and ast.unparse(call.func) in ("pd.read_csv", "pandas.read_csv")
    return call if is_pandas and "chunksize" not in statement.text else None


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
        _SAME,
        _scanned,
    ),
    _Call(
        "pivot|pivot_table",
        "{} makes a cell for every pair of row and column",
        "Keep only the pairs that occur, in a long table.",
        "the result is a Series with both keys as its index",
        _long_form,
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
        "pairwise_distances_chunked",
        "scikit-learn takes distances in chunks of 1 GiB",
        "Let it use smaller chunks.",
        _SAME,
        _in_smaller_chunks,
    ),
    _Call(
        "AgglomerativeClustering",
        "{} keeps the distance of every pair of rows",
        "Let it join only near neighbours.",
        _CHANGES,
        _with_connectivity,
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
        _nearest_only,
    ),
    _Call(
        "PolynomialFeatures",
        "{} makes a column for every product of columns",
        "Use the second degree.",
        _CHANGES,
        _lower_degree,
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
        _in_chunks,
    ),
    _Call(
        "read_csv",
        "{} gives every number 8 bytes, and needs about twice its result while it reads",
        "Read fractions as `float32`, and text that repeats as categories.",
        "7 digits of precision",
        _narrower,
    ),
    _Call(
        "to_pandas",
        "{} copies every column",
        "Let pandas share Polars' memory.",
        "the columns get Arrow's dtypes",
        _unless("=", "to_pandas", use_pyarrow_extension_array=True),
    ),
    _Call(
        "collect",
        "{} runs the whole query in memory",
        "Stream it.",
        _SAME,
        _unless("streaming", "collect", engine='"streaming"'),
    ),
)
