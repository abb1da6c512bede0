"""Sizes in `top`, against what the process really grew by."""

import subprocess
import sys

import pytest

MIB = 1 << 20

# The libraries that each needs, and an expression of 60 to 200 MiB.
VALUES = {
    "array": ("", "np.ones((1000, 10_000))"),
    "view of a deleted base": ("", "np.ones(10**7)[:5]"),
    "masked array": ("", "np.ma.array(np.ones(10**7), mask=np.ones(10**7, bool))"),
    "object array": ("", "np.array([f'{i:070}' for i in range(600_000)], dtype=object)"),
    "array over bytes": ("", "np.frombuffer(b'x' * 80_000_000)"),
    "small arrays": ("", "[np.ones(200) for _ in range(50_000)]"),
    "strings": ("", "[f'{i:050}' for i in range(800_000)]"),
    "dictionary": ("", "{str(i): i * 1.5 for i in range(600_000)}"),
    "records": ("", "[{'id': i, 'tags': [str(i), i * 0.5]} for i in range(200_000)]"),
    "instances": ("", "[Point(i * 1.0, i * 2.0) for i in range(600_000)]"),
    "a small vocabulary": ("", "[str(i) * 20 for i in range(500)] * 20_000"),
    "one object many times": ("", "[bytearray(b'x') * 80_000_000] * 50_000"),
    "closure": ("", "(lambda data: lambda: data)(np.ones(10**7))"),
    "generator": ("", "(row for row in np.ones((10, 10**6)))"),
    "cache": ("", "filled(functools.lru_cache(None)(lambda n: np.ones(10**6)))"),
    "deque": ("", "collections.deque(b'x' * (8000 + i % 2) for i in range(10_000))"),
    "pandas": ("pandas", "pandas.DataFrame({'n': np.arange(10**6), 's': texts(10**6)})"),
    "pandas objects": ("pandas", "pandas.Series(texts(600_000), dtype=object)"),
    "pandas index": (
        "pandas",
        "looked_up(pandas.Series(1.0, np.arange(2 * 10**6)[::-1] ** 2 % 10**12))",
    ),
    "arrow": ("pyarrow", "pyarrow.table({'n': np.arange(10**6), 's': texts(10**6)}).slice(5, 9)"),
    "polars": ("polars", "polars.DataFrame({'n': np.arange(10**7), 's': ['a', 'bc'] * 5_000_000})"),
    "sparse": ("scipy.sparse", "scipy.sparse.identity(6_000_000, format='csr')"),
    "image": ("PIL.Image", "PIL.Image.new('RGB', (5000, 4000), 'red')"),
}

# A new process, since one that has freed memory before reuses it without growing.
SCRIPT = """
import collections, functools, sys
import nbmem, numpy as np, psutil

class Point:
    def __init__(self, x, y):
        self.x, self.y = x, y

def filled(cached):
    [cached(n) for n in range(10)]
    return cached

def texts(count):
    return [f'{i:070}' for i in range(count)]

def looked_up(series):
    series.loc[4]
    return series

def settled_size():
    nbmem.kernel.holders.freeing.free(nbmem.kernel.session.current(), [], only='caches')
    return psutil.Process().memory_info().rss - psutil.Process().memory_info().shared

library, expression = sys.argv[1:]
exec(f'import nbmem.kernel.holders.freeing, {library or "sys"}')
if library == 'pyarrow':
    pyarrow.array(['the first conversion imports pandas'])
before = settled_size()
value = eval(expression)
grown = settled_size() - before
print(next(holder.ram for holder in nbmem.top() if holder.name == 'value'), grown)
"""


RARER = (
    "masked array",
    "array over bytes",
    "dictionary",
    "a small vocabulary",
    "generator",
    "deque",
    "pandas index",
)


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=[pytest.mark.exhaustive] * (case in RARER)) for case in VALUES],
)
@pytest.mark.sampled(every=2)
def test_a_size_is_what_the_process_grew_by(case, monkeypatch):
    library, expression = VALUES[case]
    pytest.importorskip(library or "numpy")
    monkeypatch.setenv("ARROW_DEFAULT_MEMORY_POOL", "system")  # mimalloc keeps a varying reserve

    printed = subprocess.check_output([sys.executable, "-c", SCRIPT, library, expression])

    claimed, grown = map(int, printed.split())
    assert claimed == pytest.approx(grown, rel=0.05)


def test_a_buffer_that_several_names_share_counts_once(nb):
    nb.run("a = np.ones(10**7); alias = a; view = a[::2]; box = {'a': a}; own = np.ones(10**7)")

    top = nb.top()

    assert sum(top[name]["ram"] for name in ("a", "alias", "view", "box")) < 81_000_000
    assert top["a"]["ram"] >= 80_000_000
    assert top["view"]["shared_with"] == "a"
    assert all(top[name]["frees"] < MIB for name in ("a", "alias", "view", "box"))
    assert top["own"]["frees"] == pytest.approx(80_000_000, rel=0.01)


def test_libraries_that_share_memory_count_it_once(nb):
    for library in ("pandas", "pyarrow", "polars"):
        pytest.importorskip(library)
    nb.run("""
        import pandas, pyarrow, polars
        a = np.ones(10**7)
        column, frame = pyarrow.array(a[1000:]), pandas.DataFrame({'a': a}, copy=False)
        wide = polars.DataFrame({'a': a * 2, 'b': a * 3}); narrow = wide.select('a')
    """)

    top = nb.top()

    assert sum(top[name]["ram"] for name in ("a", "column", "frame")) < 81_000_000
    assert top["wide"]["ram"] == pytest.approx(160_000_000, rel=0.01)
    assert top["wide"]["frees"] == pytest.approx(80_000_000, rel=0.01)
    assert top["narrow"]["ram"] < MIB


def test_polars_counts_long_strings_with_their_views(nb):
    pytest.importorskip("polars")
    nb.run("import polars; texts = polars.Series([f'{i:070}' for i in range(500_000)]).implode()")

    assert nb.top()["texts"]["ram"] == pytest.approx(500_000 * (16 + 70), rel=0.01)


def test_a_list_is_not_robbed_by_its_loop_variable(nb):
    nb.run("chunks = []\nfor _ in range(4):\n    chunk = np.ones(10**6)\n    chunks.append(chunk)")

    chunks = nb.top()["chunks"]

    assert chunks["ram"] == pytest.approx(32_000_000, rel=0.01)
    assert chunks["frees"] == pytest.approx(24_000_000, rel=0.01)


def test_a_mapped_files_pages_are_told_apart_and_untouched_pages_are_not_resident(nb):
    nb.run("np.save('data.npy', np.ones(10**7))")
    nb.run("mapped = np.load('data.npy', mmap_mode='r'); mapped.sum();")
    nb.run("edited = np.load('data.npy', mmap_mode='c'); edited.sum(); edited[: 5 * 10**6] = 2")
    nb.run("zeros = np.zeros(10**8); zeros[:10**7] = 1")

    top = nb.top()

    assert [top["mapped"][key] for key in ("ram", "mapped")] == pytest.approx([8e7, 8e7], rel=0.01)
    assert top["edited"]["ram"] - top["edited"]["mapped"] == pytest.approx(40_000_000, rel=0.05)
    assert top["zeros"]["ram"] == pytest.approx(80_000_000, rel=0.05)


def test_a_mapped_arrow_table_is_not_resident(nb):
    pytest.importorskip("pyarrow")
    nb.run("""
        import pyarrow, pyarrow.feather
        pyarrow.feather.write_feather(pyarrow.table({'a': np.ones(10**7)}), 't', 'uncompressed')
        table = pyarrow.ipc.open_file(pyarrow.memory_map('t')).read_all()
    """)

    table = nb.top()["table"]

    assert (
        table["ram"] - table["mapped"] < MIB < 79_000_000 < table["mapped"] + table["not_resident"]
    )


def test_module_globals_and_class_attributes_are_found(nb):
    (nb.folder / "helper.py").write_text(
        "import numpy\ndef load(key, cache={}):\n    cache[key] = numpy.ones(10**7)\n"
    )
    nb.run("import helper, json; helper.load(1); json.decoder.stash = [np.ones(5 * 10**6)]")
    nb.run("class Registry:\n    seen = [np.ones(3 * 10**6)]")

    top = nb.top()
    nb.run("del json.decoder.stash")

    assert [(h["name"], h["kind"], h["ram"] // 10**6) for h in top.values()][:3] == [
        ("helper.load", "module", 80),
        ("json.decoder.stash", "module", 40),
        ("Registry", "variable", 24),
    ]


def test_a_holder_says_what_it_is_and_which_cell_made_it(nb):
    made = nb.run("%time images = np.ones((100, 100, 100), 'float32')").reply["execution_count"]
    nb.run("def scale():\n    images = None\nimages[0] = 2")

    images = nb.top()["images"]

    assert images["description"] == "ndarray (100, 100, 100) float32"
    assert images["execution_count"] == made


def test_the_reconciliation_adds_up_to_the_process(new_nb):
    new_nb.run("named = b'x' * 100_000_000")
    new_nb.run("class Quiet(list):\n    __repr__ = object.__repr__\nQuiet([b'y' * 60_000_000])")

    ram = new_nb.evaluate("nbmem.top().reconciliation[0].to_dict()")

    parts = {part["label"]: part["size"] for part in ram["slices"]}
    assert sum(parts.values()) == pytest.approx(new_nb.resident(), abs=4 * MIB)
    assert parts["variables"] == pytest.approx(100_000_000, rel=0.02)
    assert parts["hidden holders"] == pytest.approx(60_000_000, rel=0.05)
    assert parts["unexplained"] < 20 * MIB


def test_top_says_when_only_a_restart_helps(new_nb):
    new_nb.run("words = [f'{i:060}' for i in range(2_000_000)]; words = words[::100]")

    assert "only a restart" in new_nb.run("%nbmem top").text
    assert "only a restart" in new_nb.run("%nbmem free").text


def test_native_memory_is_unexplained_and_survives_free(new_nb):
    new_nb.run("""
        import ctypes
        libc = ctypes.CDLL(None); libc.malloc.restype = ctypes.c_void_p
        ctypes.memset(libc.malloc(200_000_000), 1, 200_000_000);
    """)

    assert "only a restart" not in new_nb.run("%nbmem top").text
    assert "only a restart" in new_nb.run("%nbmem free").text
