"""Requests that are huge by mistake: a broadcast, or a wide dtype."""

import ast
import math

from nbmem.diagnosis.oom import rewrites
from nbmem.model.findings import Finding
from nbmem.model.message import Array
from nbmem.model.oom import Statement

_LONG = 1000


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
