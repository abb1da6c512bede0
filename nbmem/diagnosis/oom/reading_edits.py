"""Edits by which reading files needs less RAM. Each is given the RAM that is available."""

import ast
import re
from collections.abc import Callable

from nbmem.diagnosis.oom import rewrites
from nbmem.diagnosis.oom.setup import Setup
from nbmem.model.findings import Edit
from nbmem.model.oom import Statement

_ROWS = "100_000"
_COLLECT = '.collect(engine="streaming")'
_REDUCING = {"filter", "select", "agg", "head", "unique", "len", "drop_nulls"}
_LAZY = _REDUCING | {"group_by", "drop", "with_columns", "sort", "rename", "cast", "fill_null"}
_READERS = r"read_(csv|table|parquet|feather|json|ndjson|ipc|excel|pickle|orc)"
# The file is in the working folder, since /tmp may be RAM. It goes when the last mapping does.
_ON_DISK = """\
import tempfile, pyarrow.feather
def on_disk(table):
    with tempfile.TemporaryDirectory(dir=".", ignore_cleanup_errors=True) as folder:
        {write}
        mapped = pyarrow.feather.read_table(f"{{folder}}/table", memory_map=True)
    pyarrow.default_memory_pool().release_unused()
    return {frame}"""
_FOR_PANDAS = _ON_DISK.format(
    write='pyarrow.feather.write_feather(table, f"{folder}/table", "uncompressed")',
    frame="mapped.to_pandas(types_mapper={module}.ArrowDtype)",
)
_FOR_POLARS = _ON_DISK.format(
    write='table.lazy().sink_ipc(f"{folder}/table", compression="uncompressed")',
    frame="{module}.from_arrow(mapped, rechunk=False)",
)


def scanned(setup: Setup, statement: Statement, available: int) -> Setup | None:
    """Makes Polars' reading lazy, if this statement or each later use cuts the table down."""
    text, count = re.subn(r"\b(pl|polars)\.read_(\w+)\(", r"\1.scan_\2(", statement.text)
    tree = rewrites.parse(text)
    if not count or not isinstance(tree, ast.Assign):
        return None
    if _is_reduced(tree):
        return setup.at(statement.text, lambda _: text + _COLLECT)
    name, edits = ast.unparse(tree.targets[0]), [Edit(statement.text, text)]
    if not rewrites.last_name(getattr(tree.value, "func", tree.value)).startswith("scan_"):
        return None
    for later in statement.later:
        use = rewrites.parse(later)
        value = getattr(use, "value", None)
        source = ast.unparse(value) if value else later
        if reads := len(re.findall(rf"\b{re.escape(name)}\b", source)):
            if reads > 1 or not source.startswith(f"{name}.") or not _is_reduced(use):
                return None
            edits.append(Edit(later, later + _COLLECT))
        if isinstance(use, ast.Assign) and ast.unparse(use.targets[0]) == name:
            break
    return Setup(tuple(edits)) if len(edits) > 1 else None


def _is_reduced(statement: ast.stmt | None) -> bool:
    """Whether it is a chain of a lazy frame's own methods, of which one drops rows or columns."""
    node, methods = getattr(statement, "value", None), set()
    while isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        methods |= set() if node.func.attr.startswith("scan_") else {node.func.attr}
        node = node.func.value
    return bool(methods & _REDUCING) and methods <= _LAZY and isinstance(node, ast.Name)


def chosen_columns(setup: Setup, statement: Statement, available: int) -> Setup | None:
    """`pd.read_parquet(path)[names]` reads all the others too."""
    tree = rewrites.parse(statement.text)
    for node in ast.walk(tree) if tree and "columns=" not in statement.text else ():
        match node:
            case ast.Subscript(ast.Call(ast.Attribute(attr=name)), ast.List() as names) if name in (
                "read_parquet",
                "read_feather",
            ):
                return setup.with_keywords(name, columns=ast.unparse(names))
    return None


def on_disk(setup: Setup, statement: Statement, available: int) -> Setup | None:
    """Writes what is read to a file, piece by piece, and maps that. Joining maps copies nothing."""
    texts = [statement.text]
    if "concat" in statement.calls:
        texts += [edit.old or "" for edit in setup.statements]
    for text in texts:
        call = rewrites.call_of(text, _READERS)
        module = ast.unparse(call.func).partition(".")[0] if call else ""
        if not call or "on_disk" in text or module not in ("pd", "pandas", "pl", "polars"):
            continue
        is_pandas = module in ("pd", "pandas")
        is_one_of_many = text != statement.text or statement.loop_start or " for " in text
        reading = ast.get_source_segment(text, call) or ""
        new = (
            _pandas_on_disk(call, reading, bool(is_one_of_many))
            if is_pandas
            else _polars_on_disk(reading)
        )
        if new and (changed := setup.at(text, _replacing(reading, new))):
            helper = (_FOR_PANDAS if is_pandas else _FOR_POLARS).replace("{module}", module)
            return changed.before("import pyarrow.parquet\n" * ("ParquetFile" in new) + helper)
    return None


def streamed(setup: Setup, statement: Statement, available: int) -> Setup | None:
    """Streaming helps only a query whose result is smaller than what it reads."""
    query = " ".join(edit.old or "" for edit in setup.statements)
    if "streaming" in statement.text or not re.search(rf"\.({'|'.join(_REDUCING)})\(", query):
        return None
    keywords = {"engine": '"streaming"'}
    return setup.at(statement.text, lambda text: rewrites.with_keywords(text, "collect", keywords))


def collected_on_disk(setup: Setup, statement: Statement, available: int) -> Setup | None:
    call = rewrites.call_of(statement.text, "collect")
    is_polars = any(re.search(r"\bpl\.", edit.old or "") for edit in setup.statements)
    if not (call and isinstance(call.func, ast.Attribute) and is_polars):
        return None
    new = f"on_disk({ast.get_source_segment(statement.text, call.func.value)})"
    code = rewrites.with_call_replaced(statement.text, "collect", lambda _: new)
    changed = setup.at(statement.text, lambda _: code)
    return changed and changed.before(_FOR_POLARS.replace("{module}", "pl"))


def _replacing(old: str, new: str) -> Callable[[str], str]:
    return lambda text: text.replace(old, new, 1)


def _polars_on_disk(reading: str) -> str | None:
    scanning = re.sub(r"\.read_(?=csv|parquet|ipc|ndjson)", ".scan_", reading)
    is_eager_only = re.search(r"\b(columns|n_threads|use_pyarrow)=", reading)
    return None if is_eager_only else f"on_disk({scanning})"


def _pandas_on_disk(call: ast.Call, reading: str, is_one_of_many: bool) -> str | None:
    module, _, name = ast.unparse(call.func).partition(".")
    given = {keyword.arg: ast.unparse(keyword.value) for keyword in call.keywords}
    if "chunksize" in given:
        return f"map(on_disk, {reading})"
    if given.keys() & {"iterator", "sheet_name", None}:
        return None
    is_text = name in ("read_csv", "read_table") and not given.keys() & {"engine", "skipfooter"}
    if is_text or (name == "read_json" and given.get("lines") == "True"):
        chunks = rewrites.with_keywords(reading, name, {"chunksize": _ROWS})
        return f"{module}.concat(map(on_disk, {chunks}))"
    if is_one_of_many:
        return f"on_disk({reading})"
    if name == "read_parquet" and call.args and given.keys() <= {"columns", "engine"}:
        columns = f"columns={given['columns']}" if "columns" in given else ""
        file = f"pyarrow.parquet.ParquetFile({ast.unparse(call.args[0])}, pre_buffer=False)"
        batches = f"{file}.iter_batches({columns})"
        each = "on_disk(rows.to_pandas(ignore_metadata=True))"
        return f"{module}.concat([{each} for rows in {batches}], ignore_index=True)"
    return None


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
            chunks = rewrites.with_keywords(reading, "read_csv", {"chunksize": _ROWS})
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
