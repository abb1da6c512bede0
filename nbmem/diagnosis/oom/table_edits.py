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
    if any(keyword.arg == "on" for keyword in call.keywords):
        return _long_in_polars(owner, call)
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


def _long_in_polars(table: str, call: ast.Call) -> str | None:
    given = {keyword.arg: ast.unparse(keyword.value) for keyword in call.keywords}
    how = given.get("aggregate_function", "'first'")
    if not {"index", "values"} <= given.keys() or not re.fullmatch(r"'\w+'", how):
        return None
    keys = ", ".join(given[key].strip("[]") for key in ("index", "on"))
    cell = f"pl.col({given['values']}).{how[1:-1]}()"
    return f"{table}.group_by({keys}, maintain_order=True).agg({cell})"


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


def occupied_periods(setup: Setup, statement: Statement, available: int) -> Setup | None:
    """Only periods of a fixed length that divides a day begin where `floor` puts them."""
    match rewrites.call_of(statement.text, "resample"):
        case ast.Call(ast.Attribute(owner), [ast.Constant(str(period))], keywords) if re.fullmatch(
            r"(1|2|5|10|15|20|30)?(ms|s|min|L|S|T)|1?[hH]", period
        ) and all(keyword.arg == "on" for keyword in keywords):
            table = ast.unparse(owner)
            times = f"[{ast.unparse(keywords[0].value)}].dt" if keywords else ".index"
            new = f"{table}.groupby({table}{times}.floor({period!r}))"
            is_aggregated = re.search(
                r"\.(mean|sum|min|max|count|first|last|agg)\(", statement.text
            )
            code = rewrites.with_call_replaced(statement.text, "resample", lambda _: new)
            return setup.at(statement.text, lambda _: code) if is_aggregated else None
    return None


def as_numbers(setup: Setup, statement: Statement, available: int) -> Setup | None:
    new = '.select_dtypes(["number", "bool"]).to_numpy("float32")'
    code, count = re.subn(r"\.values\b(?!\()|\.to_numpy\(\)", new, statement.text)
    # In `fit(df, y.values)` it is the library that converts, and `y` is not at fault.
    is_own = statement.callees[:1] in (("values",), ("to_numpy",))
    return setup.at(statement.text, lambda _: code) if is_own and count == 1 else None
