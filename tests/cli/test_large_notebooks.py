"""Notebooks that are large, odd, or past the stated limits."""

import json
import tracemalloc

import pytest

from nbmem.cli.main import main
from nbmem.inquiry.notebook_file import read_notebook


def test_a_notebook_full_of_images_takes_about_its_own_size(tmp_path):
    image = {"output_type": "display_data", "data": {"image/png": "A" * 400_000}}
    cell = {"cell_type": "code", "source": "plot('📈')", "outputs": [image]}
    path = tmp_path / "plots.ipynb"
    path.write_text(json.dumps({"nbformat": 4, "cells": [cell] * 100}, ensure_ascii=False))

    tracemalloc.start()
    cells = read_notebook(str(path)).cells
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert [cell.source for cell in cells] == ["plot('📈')"] * 100
    assert peak < 1.5 * path.stat().st_size


def test_nan_and_half_a_surrogate_pair_in_an_output_are_read(tmp_path):
    output = {"data": {"application/json": [float("nan")], "text/plain": "cut \ud83d"}}
    cell = {"cell_type": "code", "source": "x", "outputs": [output]}
    (tmp_path / "odd.ipynb").write_text(json.dumps({"nbformat": 4, "cells": [cell]}))

    assert read_notebook(str(tmp_path / "odd.ipynb")).cells[0].source == "x"


@pytest.mark.parametrize("command", ["run", "explain"])
@pytest.mark.parametrize(
    ("depth", "size", "cause"), [(1, 600 << 20, "512 MiB"), (10**6, 0, "nested")]
)
def test_a_notebook_past_a_limit_is_refused(tmp_path, capsys, command, depth, size, cause):
    with open(tmp_path / "huge.ipynb", "w") as file:
        file.write('{"cells": ' + "[" * depth + " " * 10_000)
        file.truncate(size or None)

    assert main([command, str(tmp_path / "huge.ipynb")]) == 2
    assert cause in capsys.readouterr().err
