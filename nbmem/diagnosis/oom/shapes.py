"""Requests that are huge by mistake: a broadcast, a wide dtype, a merge, a dense one-hot array."""

import ast
import math
import re

from nbmem.diagnosis.oom import rewrites
from nbmem.diagnosis.oom.setup import Setup
from nbmem.model.findings import Finding, Remedy
from nbmem.model.holders import as_label
from nbmem.model.message import Array
from nbmem.model.oom import Merge, Statement

_LONG = 1000
_ONE_HOT = re.compile(r"get_dummies|one_?hot|to_categorical|label_binarize", re.I)
_ROWS_OF_IDENTITY = re.compile(r"\b(eye|identity)\(.*\)\[")


def accidental_broadcast(statement: Statement, requested: int | None) -> Finding | None:
    shapes = {operand.shape: operand.name for operand in statement.operands}
    for shape, column in shapes.items():
        rows = shape[0] if len(shape) == 2 and shape[1] == 1 else 0
        is_square = requested is None or 0.99 <= requested / max(1, rows) ** 2 <= 16.1
        if rows >= _LONG and is_square and (flat := shapes.get((rows,))):
            code = rewrites.with_suffix(statement.text, column, ".reshape(-1)")
            evidence = (
                f"`{column}` has shape `{shape}` and `{flat}` has `({rows},)`, so every row of one "
                "meets every row of the other."
            )
            text = "Unless you want every pair, flatten the column."
            remedy = rewrites.edit(text, statement.text, code, requested)
            title = f"Broadcasting makes a {rows:,} × {rows:,} result"
            return Finding("accidental-broadcast", title, (evidence,), (remedy,), "error")
    return None


def widened(statement: Statement, array: Array | None, room: int) -> Finding | None:
    """`images / 255` gives `float64`, whatever the images had."""
    size = math.prod(array.shape) * 8 if array and array.dtype == "float64" else 0
    if not array or statement.callees or not 0 < size // 2 < room * 0.9 or len(array.shape) < 3:
        return None
    names = [operand.name for operand in statement.operands if operand.shape == array.shape]
    match rewrites.parse(statement.text):
        case ast.Assign([target], ast.BinOp(left, ast.Div(), ast.Constant(number))) if (
            name := ast.unparse(left)
        ) in names:
            assigned = ast.get_source_segment(statement.text, target)
            code = f'{assigned} = np.divide({name}, {number!r}, dtype="float32")'
            text, cost = "Divide into `float32`.", "7 digits of precision"
            remedy = rewrites.edit(text, statement.text, code, size // 2, cost)
            title = f"Dividing `{name}` takes 8 bytes for each number"
            return Finding("costly-call", title, (), (remedy,), "error")
    return None


def dense_one_hot(
    statement: Statement, setup: Setup, array: Array | None, requested: int | None
) -> Finding | None:
    callees = " ".join(statement.callees)
    size = ""
    if array and len(array.shape) == 2:
        size = f" It has {array.shape[0]:,} × {array.shape[1]:,} cells."
    is_encoder = "OneHotEncoder" in statement.classes
    if not is_encoder and ("toarray" in callees or "todense" in callees):
        code = re.sub(r"\.to(array|dense)\(\)", "", statement.text)
        is_changed = code != statement.text
        text = "Keep it sparse; scikit-learn and XGBoost accept that."
        remedy = rewrites.edit(text, statement.text, code if is_changed else None, requested)
        title, evidence = "A sparse matrix is being made dense", f"Every zero takes room too.{size}"
    elif is_encoder or _is_one_hot(statement):
        sparse = (
            setup.with_keywords("OneHotEncoder", sparse_output=True)
            if is_encoder
            else setup.with_keywords("get_dummies", sparse=True)
        )
        text = "Keep it sparse." if sparse else "Keep the integer codes, or use a sparse matrix."
        remedy = rewrites.draft(text, sparse.edits if sparse else (), requested)
        title = "A dense one-hot array is nearly all zeros"
        evidence = (
            f"Each distinct value gets a column; one with IDs or free text has thousands.{size}"
        )
    else:
        return None
    return Finding("dense-one-hot", title, (evidence,), (remedy,), "error")


def _is_one_hot(statement: Statement) -> bool:
    """A function written in C leaves no frame, so then only the statement's own calls tell."""
    if any(map(_ONE_HOT.search, statement.callees)) or _ROWS_OF_IDENTITY.search(statement.text):
        return True
    return not statement.callees and "one_hot" in statement.calls


def exploding_merge(merge: Merge, statement: Statement, requested: int | None) -> Finding | None:
    left, right = merge.left, merge.right
    if merge.rows is None or merge.rows <= 2 * (left.shape[0] + right.shape[0]):
        return None
    one = as_label(left.name) if left.name else "the left table"
    other = as_label(right.name) if right.name else "the right table"
    tables = f"{one} has {left.shape[0]:,} rows and {other} has {right.shape[0]:,}"
    about = "about " * merge.is_estimate
    rows = int(float(f"{merge.rows:.2g}")) if merge.is_estimate else merge.rows
    title = f"The merge would have {about}{rows:,} rows"
    if merge.is_cross:
        evidence = f"A cross join pairs every row with every row: {tables}."
        remedy = Remedy("Filter both tables first, or join one slice at a time.")
        return Finding("exploding-merge", title, (evidence,), (remedy,), "error")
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
    code = rewrites.with_call_on_right_table(statement.text, method, call)
    remedies = (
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
