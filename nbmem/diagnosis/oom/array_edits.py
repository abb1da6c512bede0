"""Edits for a request whose size is known, whichever library made it."""

import ast
import math
import re

from nbmem.diagnosis.oom import rewrites
from nbmem.model.findings import Edit, Finding, Remedy
from nbmem.model.message import Array
from nbmem.model.oom import Statement
from nbmem.model.sizes import format_size

_MAKERS = r"ones|zeros|empty|full|array|asarray|stack|[hv]stack|concatenate|eye|\w+_like"
_FLOAT64 = r"""float|(np|numpy)\.(float64|double)|['"](float|float64)['"]"""
_MANY_ROWS = 1000
_COPIES = 5  # a call seldom needs only the array at which it failed
_COPIES_OF_PAIRS = 6
_BYTES_FOR_A_PAIR = (4, 8)  # 4 also where only one triangle is kept


def for_array(statement: Statement, array: Array | None, room: int) -> Remedy | None:
    """Returns an edit of the statement's own call that makes this array."""
    if array is None:
        return None
    if array.dtype.startswith("<U") and (call := _own_call(statement, "array|asarray")):
        code = _with_dtype(statement, call, "object")
        text = f"Store references: now every text takes the longest's {array.dtype[2:]} characters."
        return rewrites.edit(text, statement.text, code, None, "the dtype is `object`")
    half = math.prod(array.shape) * 4
    if array.dtype == "float64" and half < room and (code := _in_float32(statement)):
        code = _scaled_in_place(code)
        return rewrites.edit("Use `float32`.", statement.text, code, half, "7 digits of precision")
    if (call := _own_call(statement, "zeros|empty")) and call.args:
        module, shape = ast.unparse(call.func).partition(".")[0], ast.unparse(call.args[0])
        new = f'{module}.memmap(tempfile.TemporaryFile(dir="."), "{array.dtype}", shape={shape})'
        code = rewrites.with_call_replaced(statement.text, "zeros|empty", lambda _: new)
        edits = [Edit(statement.text, code), Edit(None, then="import tempfile")]
        is_plain = re.fullmatch(r"bool|(u?int|float|complex)\d+", array.dtype)
        cost = "slower, and the disk must have room for what is written"
        return rewrites.draft("Keep it in a file.", edits, None, cost) if is_plain else None
    return None


def _own_call(statement: Statement, names: str) -> ast.Call | None:
    """NumPy's call, unless the request came from deeper inside some library."""
    call = rewrites.call_of(statement.text, names)
    is_numpys = call and ast.unparse(call.func).startswith(("np.", "numpy."))
    is_own = all(re.fullmatch(names, callee) for callee in statement.callees)
    return call if is_numpys and is_own else None


def _with_dtype(statement: Statement, call: ast.Call, dtype: str) -> str | None:
    name = rewrites.last_name(call.func)
    if name in ("array", "asarray", "zeros", "ones", "empty") and len(call.args) == 2:
        return rewrites.with_argument(statement.text, call.args[1], dtype)
    if len(call.args) > 1 + name.startswith("full"):  # it may be given by position
        return None
    return rewrites.with_keywords(statement.text, name, {"dtype": dtype})


def _in_float32(statement: Statement) -> str | None:
    code, count = re.subn(
        rf"(\.astype\(|dtype=)({_FLOAT64})(?=[,)])", r'\1"float32"', statement.text
    )
    if count:
        return code
    call = _own_call(statement, _MAKERS)
    return _with_dtype(statement, call, '"float32"') if call else None


def _scaled_in_place(statement: str) -> str:
    """`X = np.array(...) / 255` has two such arrays at once. These two calls always copy."""
    match rewrites.parse(statement):
        case ast.Assign(
            [ast.Name(name)], ast.BinOp(ast.Call(function) as call, ast.Div(), ast.Constant(number))
        ) if rewrites.last_name(function) in ("array", "astype") and "copy=" not in statement:
            return f"{name} = {ast.get_source_segment(statement, call)}\n{name} /= {number!r}"
    return statement


def all_pairs(statement: Statement, requested: int | None, room: int) -> Finding | None:
    """A request of one number for every pair of rows, of one argument or of two."""
    rows, lengths = _most_rows(statement), {operand.shape[0] for operand in statement.operands}
    fitting = (
        length
        for length in sorted(lengths, reverse=True)
        for size in _BYTES_FOR_A_PAIR
        if length >= _MANY_ROWS and math.isclose(requested or 0, size * rows * length, rel_tol=0.01)
    )
    if not requested or not statement.calls or not (other := next(fitting, 0)):
        return None
    factor = _COPIES_OF_PAIRS * requested / max(1, room)
    remedy = _on_fewer_rows(statement, math.sqrt(factor) if other == rows else factor)
    name = next((name for name in statement.callees if name in statement.calls), None)
    name = next(iter(statement.classes), name or statement.calls[0])
    title = f"`{name}` makes a cell for every pair of rows"
    evidence = f"For {rows:,} × {other:,} rows that is {format_size(requested)}."
    return Finding("costly-call", title, (evidence,), (remedy,), "error") if remedy else None


def for_model(statement: Statement, requested: int | None, room: int) -> Remedy | None:
    """The last resort for an estimator, whose request may be taken to grow with the rows."""
    if not requested or not statement.callees:
        return None
    factor = _COPIES * requested / max(1, room)
    if rewrites.call_of(statement.text, r"fit\w*|cross_val\w+|\w+_score"):
        return _on_fewer_rows(statement, factor)
    call = rewrites.call_of(statement.text, r"predict(_proba)?|decision_function")
    if not call or len(call.args) != 1 or call.keywords or re.search(r"\bstart\b", statement.text):
        return None
    data = ast.unparse(call.args[0])
    total = next((operand.shape[0] for operand in statement.operands if operand.name == data), 0)
    if not (rows := rewrites.round_down(int(total / max(2, factor)))):
        return None
    each = f"{ast.unparse(call.func)}({data}[start : start + {rows}])"
    new = f"np.concatenate([{each} for start in range(0, {data}.shape[0], {rows})])"
    code = rewrites.with_call_replaced(statement.text, rewrites.last_name(call.func), lambda _: new)
    text, cost = f"Predict {rows:,} rows at a time.", "the results stay the same"
    return rewrites.edit(text, statement.text, code, None, cost)


def _most_rows(statement: Statement) -> int:
    return max((operand.shape[0] for operand in statement.operands), default=0)


def _on_fewer_rows(statement: Statement, factor: float) -> Remedy | None:
    """A slice works on arrays, frames and tensors alike, and keeps `X` and `y` in step."""
    rows, step = _most_rows(statement), max(2, math.ceil(factor))
    names = [operand.name for operand in statement.operands if operand.shape[0] == rows]
    match rewrites.parse(statement.text):
        case ast.Assign([ast.Name(target)]) if not any(
            re.match(rf"{target}\b", name) for name in names
        ):
            pass
        case ast.Expr():
            pass
        case _:  # the part would be stored in the data, or in its place
            return None
    # `df.price` is an operand, and so is the `df` in it.
    outer = [n for n in names if not any(n.startswith((f"{m}.", f"{m}[")) for m in names)]
    code: str | None = statement.text
    for name in outer:
        code = code and rewrites.with_suffix(code, name, f"[::{step}]")
    if rows < _MANY_ROWS or rows // step < 100 or not code or "[::" in statement.text:
        return None
    text, cost = f"Use one row in {step:,}.", f"the result covers only {-(-rows // step):,} rows"
    return rewrites.edit(text, statement.text, code, None, cost)
