"""DuckDB's databases, asked through a cursor of our own.

That is a separate connection, so it waits for no query and disturbs no result or transaction.
"""

import itertools
import sys
import weakref
from typing import Any

from nbmem.heap.parts import Buffer, TypeReader
from nbmem.model.tally import RAM

_Error = sys.modules["duckdb"].Error
_USAGE = "select coalesce(sum(memory_usage_bytes), 0) from system.main.duckdb_memory()"
_CONNECTIONS = "from system.main.duckdb_connection_count()"

_databases: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()
_numbers = itertools.count(1)


def _contents(connection: Any) -> list[Buffer]:
    try:
        size = _ask(connection, _USAGE)
    except _Error:  # closed, or older than 0.10
        return []
    if connection not in _databases:
        others = {number: other for other, number in list(_databases.items())}
        same = (number for number, other in others.items() if _is_same(connection, other, size))
        _databases[connection] = next(same, None) or next(_numbers)
    return [Buffer(RAM, -_databases[connection] << 40, size, "external")]


def _is_same(connection: Any, other: Any, size: int) -> bool:
    """A database has no identity, but counts the connections that are open to it."""
    try:
        before = _ask(other, _CONNECTIONS)
        with connection.cursor():
            return _ask(other, _CONNECTIONS) > before
    except _Error:  # closed, or older than 1.4
        return _has_size(other, size)


def _has_size(connection: Any, size: int) -> bool:
    try:
        return size > 0 and _ask(connection, _USAGE) == size
    except _Error:
        return False


def _ask(connection: Any, query: str) -> int:
    with connection.cursor() as cursor:
        return int(cursor.execute(query).fetchone()[0])


READERS = {
    "DuckDBPyConnection": TypeReader(_contents, family="object"),
    "DuckDBPyRelation": TypeReader(family="object"),
}
