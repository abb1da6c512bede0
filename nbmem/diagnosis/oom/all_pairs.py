"""A product of all rows with all rows, of which the statement keeps only a little for each row."""

import ast
import re

from nbmem.diagnosis.oom import rewrites
from nbmem.model.findings import Finding
from nbmem.model.oom import Statement
from nbmem.model.sizes import format_size

_PRODUCTS = ("matmul", "mm", "dot", "cdist")
_REDUCTIONS = ("topk", "max", "min", "amax", "amin", "argmax", "argmin", "sum", "mean", "logsumexp")
_BY_ELEMENT = ("abs", "sqrt", "square", "exp", "pow")
_NEW_AXIS = re.compile(r"\(?:, (None|np\.newaxis)")
_SHARE_OF_ROOM = 8  # a reduction may copy its input, or sort it with 8-byte indices


def reduced_pairs(
    statement: Statement, requested: int | None, room: int, is_tensor: bool
) -> Finding | None:
    """`(a @ b.T).topk(5, dim=1)` gives the same when `a` is taken a few rows at a time."""
    indexed = statement.text.replace(".unsqueeze(1)", "[:, None]").replace(
        ".unsqueeze(0)", "[None]"
    )
    tree = rewrites.parse(indexed)
    if not requested or not isinstance(tree, ast.Assign) or len(tree.targets) != 1:
        return None
    product = _reduced_by_rows(tree.value)
    left = product and _left_side(product)
    if not left and (product := _broadcast_rows(tree.value)):
        left = product.value
    name = ast.unparse(left) if left else ""
    shape = next((operand.shape for operand in statement.operands if operand.name == name), ())
    if not product or len(shape) != 2 or requested < 8 * shape[0] * shape[1]:
        return None
    rows = rewrites.round_down(shape[0] * room // _SHARE_OF_ROOM // requested)
    if not 0 < rows < shape[0]:
        return None
    whole, i = ast.unparse(product), "i"
    while re.search(rf"\b{i}\b", statement.text):  # the user's own index must keep its value
        i += "i"
    part = whole.replace(*_places(product, name, f"{name}[{i} : {i} + {rows}]"), 1)
    each = ast.unparse(tree.value).replace(whole, part, 1)
    parts = f"[{each} for {i} in range(0, len({name}), {rows})]"
    join = "torch.cat" if is_tensor else "np.concatenate"
    is_pair = isinstance(target := tree.targets[0], ast.Tuple)
    if is_tensor and not is_pair and _gives_a_pair(tree.value):
        return None
    joined = f"map({join}, zip(*{parts}))" if is_pair else f"{join}({parts})"
    code = f"{ast.get_source_segment(indexed, target)} = {joined}"
    text, cost = f"Take {rows:,} rows at a time.", "the results stay the same"
    remedy = rewrites.edit(text, statement.text, code, None, cost)
    what = f"Broadcasting `{whole}`" if isinstance(product, ast.Subscript) else f"`{whole}`"
    title = f"{what} makes a cell for every pair of rows"
    evidence = f"That is {format_size(requested)}, of which the line keeps a little for each row."
    return Finding("costly-call", title, (evidence,), (remedy,), "error")


def _reduced_by_rows(node: ast.expr) -> ast.expr | None:
    """Returns what is reduced along its last axis, if only a part or a copy of that is taken."""
    match node:
        case ast.Attribute(inner, "indices" | "values") | ast.Call(
            ast.Attribute(inner, "cpu" | "detach")
        ):
            return _reduced_by_rows(inner)
        case ast.Call(ast.Attribute(owner, method), arguments, keywords) if method in _REDUCTIONS:
            is_function = ast.unparse(owner) in ("torch", "np") and arguments
            data, *rest = arguments if is_function else [owner, *arguments]
            axes = [*rest[method == "topk" :][:1]]
            axes += [keyword.value for keyword in keywords if keyword.arg in ("dim", "axis")]
            axis = ast.unparse(axes[0]) if axes else "-1" if method == "topk" else ""
            return data if axis in ("1", "-1") else None
    return None


def _broadcast_rows(value: ast.expr) -> ast.Subscript | None:
    """Returns the `a[:, None]` of a sum over a broadcast, if no step mixes the rows of `a`."""
    nodes = list(ast.walk(value))
    items = [node for node in nodes if isinstance(node, ast.Subscript)]
    rows = [item for item in items if _NEW_AXIS.match(ast.unparse(item.slice))]
    axes = [_axis(node) for node in nodes if isinstance(node, ast.Call)]
    others = (ast.unparse(item.slice) for item in items if item not in rows)
    is_plain = all(index.lstrip("(").startswith(("None", "np.newaxis")) for index in others)
    names = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    names |= {rewrites.last_name(node.func) for node in nodes if isinstance(node, ast.Call)}
    is_plain &= names <= {*_BY_ELEMENT, *_REDUCTIONS, "norm", "linalg", "newaxis"} - {"topk"}
    is_by_rows = any(axes) and {*axes} <= {"", "1", "2", "-1"}
    return rows[0] if len(rows) == 1 and is_plain and is_by_rows else None


def _axis(call: ast.Call) -> str | None:
    """Returns the axis that a call reduces; an empty text if it reduces none."""
    if rewrites.last_name(call.func) in _BY_ELEMENT:
        return ""
    axes = [keyword.value for keyword in call.keywords if keyword.arg in ("dim", "axis")]
    if isinstance(call.func, ast.Attribute) and call.func.attr != "norm":
        axes += call.args[ast.unparse(call.func.value) in ("np", "torch") :]
    return ast.unparse(axes[0]) if axes else None


def _gives_a_pair(node: ast.expr) -> bool:
    return isinstance(node, ast.Call) and rewrites.last_name(node.func) in ("topk", "max", "min")


def _left_side(product: ast.expr) -> ast.expr | None:
    match product:
        case ast.BinOp(left, ast.MatMult()):
            return left
        case ast.Call(function, [left, _, *_]) if rewrites.last_name(function) in _PRODUCTS:
            return left
    return None


def _places(product: ast.expr, name: str, sliced: str) -> tuple[str, str]:
    """The name may also be a part of the function's, as `c` is of `cdist`."""
    start = "(" * isinstance(product, ast.Call)
    return start + name, start + sliced
