"""Edits by which pandas and Polars need less RAM. Each is given the RAM that is available."""

import ast
import math
import re

from nbmem.diagnosis.oom import rewrites
from nbmem.diagnosis.oom.setup import Setup
from nbmem.model.oom import Statement

_BYTES_FOR_A_PAIR = 32  # the result, and the copies that plotting or sorting it makes


def long_form(setup: Setup, statement: Statement, available: int) -> Setup | None:
    call = rewrites.call_of(statement.text, "crosstab|pivot|pivot_table|unstack")
    if not call or not (new := _without_empty_cells(call)):
        return None
    name = rewrites.last_name(call.func)
    return setup.at(
        statement.text, lambda text: rewrites.with_call_replaced(text, name, lambda _: new)
    )


def _without_empty_cells(call: ast.Call) -> str | None:
    owner, _, name = ast.unparse(call.func).rpartition(".")
    if name == "unstack":
        return owner
    # `pd.pivot_table(df, ...)` names the table first, and `df.pivot_table(...)` does not.
    arguments = list(map(ast.unparse, call.args))
    is_function = owner in ("pd", "pandas")
    table = arguments.pop(0) if is_function and arguments and name != "crosstab" else owner
    order = ["index", "columns", "values"]
    given = dict(
        zip(["values", *order[:2]] if name == "pivot_table" else order, arguments, strict=False)
    )
    given |= {keyword.arg or "": ast.unparse(keyword.value) for keyword in call.keywords}
    if not {"index", "columns"} <= given.keys():
        return None
    keys = [given[key][1:-1] if given[key][0] == "[" else given[key] for key in order[:2]]
    if name == "crosstab":
        is_plain = is_function and len(given) == 2
        return f"{owner}.MultiIndex.from_arrays([{', '.join(keys)}]).value_counts()" * is_plain
    values, how = (
        f"[{given['values']}]" if "values" in given else "",
        given.get("aggfunc", "'mean'"),
    )
    how = "'first'" if name == "pivot" else how
    return (
        f"{given.get('data', table)}.groupby([{', '.join(keys)}], observed=True){values}.agg({how})"
    )


def by_columns(setup: Setup, statement: Statement, available: int) -> Setup | None:
    shapes = [operand.shape for operand in statement.operands if len(operand.shape) == 2]
    is_tall = shapes and all(rows > 10 * columns for rows, columns in shapes)
    if not is_tall or not re.search(
        r"\b(np|numpy)\.co(rrcoef|v)\((?!.*(rowvar|\.T\b))", statement.text
    ):
        return None
    return setup.at(
        statement.text, lambda text: rewrites.with_keywords(text, "corrcoef|cov", {"rowvar": False})
    )


def most_varying(setup: Setup, statement: Statement, available: int) -> Setup | None:
    call = rewrites.call_of(statement.text, "corr|cov")
    table, _, method = ast.unparse(call.func).rpartition(".") if call else ("", "", "")
    shape = next((operand.shape for operand in statement.operands if operand.name == table), ())
    count = rewrites.round_down(math.isqrt(available // _BYTES_FOR_A_PAIR))
    if len(shape) != 2 or not 1 < count < shape[1]:
        return None
    chosen = f"[{table}.var(numeric_only=True).nlargest({count}).index]"
    return setup.at(statement.text, lambda text: rewrites.with_call_before(text, (method,), chosen))


def scanned(setup: Setup, statement: Statement, available: int) -> Setup | None:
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


def in_chunks(setup: Setup, statement: Statement, available: int) -> Setup | None:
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


def narrower(setup: Setup, statement: Statement, available: int) -> Setup | None:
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
