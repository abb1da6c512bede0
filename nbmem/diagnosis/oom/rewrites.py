"""The user's own statements, changed so that they can be pasted back. None where that is unsafe."""

import ast
import textwrap
from collections.abc import Callable

from nbmem.model.findings import Remedy
from nbmem.model.oom import Batch

_LONGEST = 400


def edit(
    text: str, old: str | None, new: str | None, returns: int | None, cost: str | None = None
) -> Remedy:
    """Returns a remedy that replaces a statement. The kernel then finds its cell."""
    return Remedy(text, new or None, returns, cost, replaces=old if new else None)


def with_call_on_stored_value(statement: str, call: str) -> str | None:
    """`losses.append(loss)` to `losses.append(loss.item())`, and likewise for `=` and `+=`."""
    match _parse(statement):
        case ast.Expr(value=ast.Call(args=[value])):
            pass
        case ast.Assign(targets=[target], value=ast.BinOp(left=left, right=value)) if ast.unparse(
            target
        ) == ast.unparse(left):
            pass
        case ast.AugAssign(value=value) | ast.Assign(value=value):
            pass
        case _:
            return None
    is_atomic = isinstance(value, (ast.Name, ast.Attribute, ast.Call, ast.Subscript))
    return _changed(statement, value, lambda text: (text if is_atomic else f"({text})") + call)


def without_gradients(statement: str) -> str | None:
    if _parse(statement) is None:
        return None
    return "with torch.no_grad():\n" + textwrap.indent(statement, "    ")


def in_chunks(statement: str, batch: Batch, rows: int) -> str | None:
    """`y = model(X)` to the same over slices of `X`, joined."""
    if not batch.call or not batch.argument or statement.count(batch.call) != 1:
        return None
    sliced = with_suffix(batch.call, batch.argument, f"[start : start + {rows}]")
    if sliced is None:
        return None
    part = sliced if batch.is_result_used else f"{sliced}.cpu()"
    loop = f"for start in range(0, len({batch.argument}), {rows})"
    joined = f"torch.cat([\n    {part}\n    {loop}\n])"
    return without_gradients(statement.replace(batch.call, joined))


def with_suffix(statement: str, path: str, suffix: str) -> str | None:
    """Returns the statement with `suffix` after each place where `path` is read."""
    tree = _parse(statement)
    reads = [
        node
        for node in (ast.walk(tree) if tree else ())
        if isinstance(node, (ast.Name, ast.Attribute, ast.Subscript))
        and isinstance(node.ctx, ast.Load)
        and ast.unparse(node) == path
    ]
    for node in sorted(reads, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        statement = _changed(statement, node, lambda text: text + suffix)
    return statement if reads else None


def with_call_on_right_table(statement: str, call: str) -> str | None:
    """`a.merge(b, on="k")` to `a.merge(b.drop_duplicates(["k"]), on="k")`."""
    tree = _parse(statement)
    calls = [node for node in (ast.walk(tree) if tree else ()) if isinstance(node, ast.Call)]
    merges = [node for node in calls if ast.unparse(node.func).rpartition(".")[2] == "merge"]
    if len(merges) != 1:
        return None
    is_function = ast.unparse(merges[0].func) in ("merge", "pd.merge", "pandas.merge")
    named = [keyword.value for keyword in merges[0].keywords if keyword.arg == "right"]
    for table in named or merges[0].args[is_function : is_function + 1]:
        if isinstance(table, (ast.Name, ast.Attribute, ast.Call, ast.Subscript)):
            return _changed(statement, table, lambda text: text + call)
    return None


def with_keyword(statement: str, function: str, keyword: str) -> str | None:
    call = _call_of(statement, function)
    if (
        call is None
        or not call.args
        or any(k.arg and keyword.startswith(k.arg) for k in call.keywords)
    ):
        return None
    last = max(
        [*call.args, *(k.value for k in call.keywords)], key=lambda n: (n.lineno, n.col_offset)
    )
    return _changed(statement, last, lambda text: f"{text}, {keyword}")


def with_argument(statement: str, keyword: str, value: str) -> str | None:
    """Returns the statement with another value for a keyword that it already has."""
    tree = _parse(statement)
    for node in ast.walk(tree) if tree else ():
        if isinstance(node, ast.keyword) and node.arg == keyword:
            return _changed(statement, node.value, lambda _: value)
    return None


def with_number(statement: str, old: int, new: int) -> str | None:
    """`train(64)` to `train(16)`, if the number stands there only once."""
    tree = _parse(statement)
    constants = (n for n in (ast.walk(tree) if tree else ()) if isinstance(n, ast.Constant))
    places = [node for node in constants if node.value == old]
    return _changed(statement, places[0], lambda _: str(new)) if len(places) == 1 else None


def with_call_before(statement: str, methods: tuple[str, ...], call: str) -> str | None:
    """`Net().cuda()` to `Net().half().cuda()`."""
    for method in methods:
        if (found := _call_of(statement, method)) and isinstance(found.func, ast.Attribute):
            return _changed(statement, found.func.value, lambda text: text + call)
    return None


def _call_of(statement: str, name: str) -> ast.Call | None:
    tree = _parse(statement)
    calls = (node for node in (ast.walk(tree) if tree else ()) if isinstance(node, ast.Call))
    return next((call for call in calls if ast.unparse(call.func).rpartition(".")[2] == name), None)


def _parse(statement: str) -> ast.stmt | None:
    try:
        body = ast.parse(statement).body if len(statement) <= _LONGEST else []
    except SyntaxError:
        return None
    return body[0] if len(body) == 1 else None


def _changed(statement: str, node: ast.expr, change: Callable[[str], str]) -> str:
    """Keeps the user's own spelling of the rest. Columns count the bytes of UTF-8."""
    lines = statement.encode().splitlines(keepends=True)
    start = sum(map(len, lines[: node.lineno - 1])) + node.col_offset
    end = sum(map(len, lines[: (node.end_lineno or 1) - 1])) + (node.end_col_offset or 0)
    whole = b"".join(lines)
    return whole[:start].decode() + change(whole[start:end].decode()) + whole[end:].decode()
