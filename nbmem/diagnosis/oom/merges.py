"""A merge or join whose result has many times the rows of its tables."""

import ast
import re

from nbmem.diagnosis.oom import rewrites
from nbmem.model.findings import Finding, Remedy
from nbmem.model.holders import as_label
from nbmem.model.oom import Merge, Statement

_BYTES_FOR_A_CELL = 48  # pandas' indexers, the merged slice, and what a filter makes of it


def exploding_merge(
    merge: Merge, statement: Statement, requested: int | None, room: int
) -> Finding | None:
    left, right = merge.left, merge.right
    if merge.rows is None or merge.rows <= 2 * (left.shape[0] + right.shape[0]):
        return None
    one = as_label(left.name) if left.name else "the left table"
    other = as_label(right.name) if right.name else "the right table"
    tables = f"{one} has {left.shape[0]:,} rows and {other} has {right.shape[0]:,}"
    about = "about " * merge.is_estimate
    rows = int(float(f"{merge.rows:.2g}")) if merge.is_estimate else merge.rows
    title = f"The merge would have {about}{rows:,} rows"
    piecewise = tuple(filter(None, [_piecewise(merge, statement, room)]))
    if merge.is_cross:
        evidence = f"A cross join pairs every row with every row: {tables}."
        remedy = Remedy("Filter both tables first, or join one slice at a time.")
        return Finding("exploding-merge", title, (evidence,), (*piecewise, remedy), "error")
    evidence = f"Repeated keys multiply rows: {tables}."
    if merge.commonest:
        key, on_left, on_right = merge.commonest
        evidence += f" The key {as_label(key)} alone is in {about}{on_left:,} and "
        evidence += f"{on_right:,} of them."
    method, unique, check = (
        ("join", "unique", "m:1")
        if merge.is_polars
        else ("merge", "drop_duplicates", "many_to_one")
    )
    call = f".{unique}({list(merge.keys)!r}{', keep=' + repr('first') if merge.is_polars else ''})"
    if not merge.keys:
        method = "merge" if "right_index" in statement.text else "join"
        call = ".loc[lambda table: ~table.index.duplicated()]"
    code = rewrites.with_call_on_right_table(statement.text, method, call, right.name)
    remedies = (
        *piecewise,
        rewrites.edit(
            "If each row should find one match, merge with one row for each key.",
            statement.text,
            code,
            requested,
            "keeps each key's first row only",
        ),
        Remedy(f"`validate='{check}'` makes such a merge fail at once."),
    )
    return Finding("exploding-merge", title, (evidence,), remedies, "error")


def _piecewise(merge: Merge, statement: Statement, room: int) -> Remedy | None:
    """Where the statement keeps little of the result, the whole need never exist."""
    match rewrites.parse(statement.text):
        case ast.Assign([target], ast.Call(ast.Attribute(inner, method)) as whole):
            assigned = ast.get_source_segment(statement.text, target)
        case _:
            return None
    join = rewrites.call_of(statement.text, "merge|join")
    if not join or not isinstance(join.func, ast.Attribute) or not merge.rows:
        return None
    left, text = ast.unparse(join.func.value), ast.unparse(whole)
    if merge.is_polars:
        if method not in ("filter", "agg", "head") or not text.startswith(f"{left}.join("):
            return None
        lazy = rewrites.with_call_on_right_table(text, "join", ".lazy()") or ""
        code = f'{assigned} = {left}.lazy(){lazy[len(left) :]}.collect(engine="streaming")'
        cost = "the rows may come in another order"
        return rewrites.edit("Stream it.", statement.text, lazy and code, None, cost)
    hows = [ast.unparse(keyword.value) for keyword in join.keywords if keyword.arg == "how"]
    is_by_rows = {*hows} <= {"'cross'", "'inner'", "'left'"} and len(join.args) == 1
    is_filtered = method == "query" and ast.dump(inner) == ast.dump(join)
    columns = sum(side.shape[-1] for side in (merge.left, merge.right))
    rows = rewrites.round_down(
        room // (_BYTES_FOR_A_CELL * columns) * merge.left.shape[0] // merge.rows
    )
    if not (is_by_rows and is_filtered and rows and left == merge.left.name):
        return None
    each = f"{left}.iloc[start : start + {rows}]{text[len(left) :]}"
    code = f"{assigned} = pd.concat([{each} for start in range(0, len({left}), {rows})])"
    remedy = f"Merge {rows:,} rows at a time, and filter each part."
    is_safe = "start" not in statement.text and not re.search(r"@|\.\w+\(", _query(whole))
    return (
        rewrites.edit(remedy, statement.text, code, None, "the index differs") if is_safe else None
    )


def _query(call: ast.Call) -> str:
    """Its `@name` is not seen inside a comprehension, and `x.mean()` would be each part's own."""
    return ast.unparse(call.args[0]) if call.args else "@"
