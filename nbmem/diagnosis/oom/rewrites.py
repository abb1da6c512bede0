"""The user's own statements, changed so that they can be pasted back. None where that is unsafe."""

import ast
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence

from nbmem.model.findings import Draft, Edit, Remedy

_LONGEST = 4000


def edit(
    text: str, old: str | None, new: str | None, returns: int | None, cost: str | None = None
) -> Remedy:
    """Returns a remedy that replaces a statement. The kernel then finds its cell."""
    return draft(text, [Edit(old, new)] if old and new else [], returns, cost)


def draft(text: str, edits: Sequence[Edit], returns: int | None, cost: str | None = None) -> Remedy:
    if not edits:
        return Remedy(text, None, returns, cost)
    return Draft(text, None, returns, cost, edits=tuple(edits))


def with_call_on_stored_value(
    statement: str, call: str, fields: Sequence[str | int] = ()
) -> str | None:
    """`losses.append(loss)` to `losses.append(loss.item())`, and likewise for `=` and `+=`.

    With `fields`, the value must be a record that is written out, and those parts of it change.
    """
    value = _stored_value(statement)
    if value is None or not {*fields} <= (record := _parts_of_record(value)).keys():
        return None
    return _with_call_on(statement, [record[field] for field in fields] or [value], call)


def with_stored_value_changed(statement: str, change: Callable[[str], str]) -> str | None:
    value = _stored_value(statement)
    return _changed(statement, value, change) if value else None


def with_call_on_element(statement: str, call: str) -> str | None:
    """`[f(x) for x in xs]` to `[f(x).cpu() for x in xs]`, in the outermost comprehension."""
    element = element_of(statement)
    if element is None or _parts_of_record(element):
        return None
    return _with_call_on(statement, [element], call)


def element_of(statement: str) -> ast.expr | None:
    for node in ast.walk(parse(statement) or ast.Pass()):
        match node:
            case ast.ListComp(element) | ast.GeneratorExp(element) | ast.DictComp(value=element):
                return element
    return None


def _stored_value(statement: str) -> ast.expr | None:
    match parse(statement):
        case ast.Assign([target], ast.BinOp(left, _, value)) if ast.unparse(target) == ast.unparse(
            left
        ):
            return value
        case (
            ast.Expr(ast.Call(args=[value])) | ast.AugAssign(value=value) | ast.Assign(value=value)
        ):
            return value
    return None


def _with_call_on(statement: str, parts: Sequence[ast.expr], call: str) -> str | None:
    is_atomic = all(
        isinstance(p, (ast.Name, ast.Attribute, ast.Call, ast.Subscript)) for p in parts
    )
    return _all_changed(statement, parts, lambda text: (text if is_atomic else f"({text})") + call)


def _parts_of_record(record: ast.expr) -> dict[object, ast.expr]:
    match record:
        case ast.Dict(keys, values):
            return dict(zip((getattr(key, "value", None) for key in keys), values, strict=True))
        case ast.Call(ast.Name("dict"), [], keywords):
            return {keyword.arg: keyword.value for keyword in keywords}
        case ast.Tuple(items) | ast.List(items) if ast.Starred not in map(type, items):
            return dict(enumerate(items))
    return {}


def without_gradients(statement: str) -> str | None:
    return within("torch.no_grad()", statement)


def within(manager: str, statement: str) -> str | None:
    if parse(statement) is None:
        return None
    return f"with {manager}:\n" + textwrap.indent(statement, "    ")


def with_inputs_sliced(call: str, arguments: Sequence[str], index: str) -> str | None:
    """`model(x, **rest)` to the same over `x[index]`, and over that part of each of `rest`."""
    sliced: str | None = call
    for argument in dict.fromkeys(arguments):
        name = argument.removeprefix("**")
        each = f"v[{index}]" + " if v.ndim > 1 else v" * ("," in index)
        new = (
            f"{name}[{index}]" if name == argument else f"{{k: {each} for k, v in {name}.items()}}"
        )
        sliced = sliced and _with_reads_changed(sliced, name, lambda _, new=new: new)  # type: ignore[misc]
    return sliced if arguments else None


def with_suffix(statement: str, path: str, suffix: str) -> str | None:
    """Returns the statement with `suffix` after each place where `path` is read."""
    return _with_reads_changed(statement, path, lambda text: text + suffix)


def with_suffix_on_parts(statement: str, name: str, suffix: str) -> str | None:
    """Puts `suffix` after each `name[...]`. None if more than its size is used in another way."""
    nodes = [*ast.walk(parse(statement) or ast.Name(name))]
    parts = [
        node
        for node in nodes
        if isinstance(node, ast.Subscript)
        and isinstance(node.ctx, ast.Load)
        and ast.unparse(node.value) == name
    ]
    sizes = re.findall(rf"\blen\({name}\)|(?<![\w.]){name}\.(?:shape|size)\b", statement)
    if sum(isinstance(n, ast.Name) and n.id == name for n in nodes) != len(parts) + len(sizes):
        return None
    return _all_changed(statement, parts, lambda text: text + suffix) or statement


def _with_reads_changed(statement: str, path: str, change: Callable[[str], str]) -> str | None:
    tree = parse(statement)
    reads = [
        node
        for node in (ast.walk(tree) if tree else ())
        if isinstance(node, (ast.Name, ast.Attribute, ast.Subscript))
        and isinstance(node.ctx, ast.Load)
        and ast.unparse(node) == path
    ]
    return _all_changed(statement, reads, change)


def with_call_on_right_table(statement: str, method: str, call: str, name: str = "") -> str | None:
    """`a.merge(b, on="k")` to `a.merge(b.drop_duplicates(["k"]), on="k")`.

    Of several merges, it takes the one whose right table is `name`.
    """
    tree = parse(statement)
    calls = (node for node in (ast.walk(tree) if tree else ()) if isinstance(node, ast.Call))
    tables = [_right_table(node) for node in calls if last_name(node.func) == method]
    if len(tables) > 1:
        tables = [table for table in tables if table and ast.unparse(table) == name]
    match tables:
        case [ast.Name() | ast.Attribute() | ast.Call() | ast.Subscript() as table]:
            return _changed(statement, table, lambda text: text + call)
    return None


def _right_table(merge: ast.Call) -> ast.expr | None:
    is_function = ast.unparse(merge.func) in ("merge", "pd.merge", "pandas.merge")
    named = [keyword.value for keyword in merge.keywords if keyword.arg in ("right", "other")]
    return next(iter(named or merge.args[is_function:]), None)


def with_keywords(
    statement: str, function: str, keywords: Mapping[str, object], spread: Mapping[str, str] = {}
) -> str | None:
    """Sets keywords in the first call whose name matches the pattern `function`.

    `spread` names, for a keyword, a dictionary that has it and that may be passed with `**`.
    """
    for name, value in keywords.items():
        if (call := call_of(statement, function)) is None:
            return None
        given = next((keyword.value for keyword in call.keywords if keyword.arg == name), None)
        arguments: list[ast.expr | ast.keyword] = [
            *call.args,
            *(keyword for keyword in call.keywords if keyword.arg),
        ]
        if given:
            statement = _changed(statement, given, lambda _, value=value: str(value))  # type: ignore[misc]
        elif name in spread and (
            overridden := _overridden(statement, call, spread[name], name, value)
        ):
            statement = overridden
        elif arguments:
            last = max(arguments, key=lambda node: (node.lineno, node.col_offset))
            line = statement.splitlines()[last.lineno - 1]
            is_alone = last.lineno > call.lineno and not line[: last.col_offset].strip()
            gap = "\n" + line[: last.col_offset] if is_alone else " "
            statement = _changed(statement, last, f"{{}},{gap}{_escaped(name, value)}".format)
        else:
            head, rest = _source(statement, call.func), ", " * bool(call.keywords)
            new = f"{head}({name}={value}{rest}{_source(statement, call)[len(head) + 1 :]}"
            statement = _changed(statement, call, lambda _, new=new: new)  # type: ignore[misc]
    return statement


def _overridden(statement: str, call: ast.Call, holder: str, key: str, value: object) -> str | None:
    for mapping in (keyword.value for keyword in call.keywords if not keyword.arg):
        if re.search(rf"\b{holder}\b", ast.unparse(mapping)):
            return _changed(statement, mapping, lambda text: f'{{**{text}, "{key}": {value}}}')
    return None


def _escaped(name: str, value: object) -> str:
    return f"{name}={value}".replace("{", "{{").replace("}", "}}")


def with_numbers(
    statement: str, find: Callable[[ast.AST], Iterable[ast.expr]], old: int, new: int
) -> str | None:
    """Changes the number wherever `find` points at it."""
    tree = parse(statement)
    found = (part for node in (ast.walk(tree) if tree else ()) for part in find(node))
    places = {part for part in found if isinstance(part, ast.Constant) and part.value == old}
    return _all_changed(statement, places, lambda _: str(new))


def with_argument(statement: str, argument: ast.expr, code: str) -> str:
    return _changed(statement, argument, lambda _: code)


def with_call_replaced(statement: str, function: str, change: Callable[[str], str]) -> str | None:
    call = call_of(statement, function)
    return _changed(statement, call, change) if call else None


def with_call_before(statement: str, methods: tuple[str, ...], call: str) -> str | None:
    """`Net().cuda()` to `Net().half().cuda()`."""
    for method in methods:
        if (found := call_of(statement, method)) and isinstance(found.func, ast.Attribute):
            return _changed(statement, found.func.value, lambda text: text + call)
    return None


def call_of(statement: str, pattern: str) -> ast.Call | None:
    tree = parse(statement)
    calls = (node for node in (ast.walk(tree) if tree else ()) if isinstance(node, ast.Call))
    return next((call for call in calls if re.fullmatch(pattern, last_name(call.func))), None)


def round_down(number: int) -> int:
    """Keeps the first digit, as a person who types a size would."""
    return int(str(number)[0].ljust(len(str(number)), "0"))


def is_loop(statement: str) -> bool:
    return isinstance(parse(statement), (ast.For, ast.While))


def last_name(node: ast.expr) -> str:
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))


def parse(statement: str) -> ast.stmt | None:
    """The header of a loop or a function counts as a statement."""
    try:
        body = ast.parse(statement[:_LONGEST] + " ..." * statement.endswith(":")).body
    except SyntaxError:
        return None
    return body[0] if len(body) == 1 and len(statement) <= _LONGEST else None


def _source(statement: str, node: ast.expr) -> str:
    return ast.get_source_segment(statement, node) or ""


def _all_changed(
    statement: str, nodes: Iterable[ast.expr], change: Callable[[str], str]
) -> str | None:
    backwards = sorted(nodes, key=lambda node: (node.lineno, node.col_offset), reverse=True)
    for node in backwards:
        statement = _changed(statement, node, change)
    return statement if backwards else None


def _changed(statement: str, node: ast.expr | ast.keyword, change: Callable[[str], str]) -> str:
    """Keeps the user's own spelling of the rest. Columns count the bytes of UTF-8."""
    lines = statement.encode().splitlines(keepends=True)
    start = sum(map(len, lines[: node.lineno - 1])) + node.col_offset
    end = sum(map(len, lines[: (node.end_lineno or 1) - 1])) + (node.end_col_offset or 0)
    whole = b"".join(lines)
    return whole[:start].decode() + change(whole[start:end].decode()) + whole[end:].decode()
