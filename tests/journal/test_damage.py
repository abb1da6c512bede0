"""`nbmem postmortem` on journals that are damaged, or newer than this nbmem."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nbmem.cli.main import main

ENTRIES = Path(__file__).with_name("format-1.jsonl").read_text().splitlines()


@pytest.fixture
def postmortem(tmp_path, capsys):
    def run(entries):
        (tmp_path / "journals").mkdir(exist_ok=True)
        lines = "".join(json.dumps(entry) + "\n" for entry in entries)
        (tmp_path / "journals/1700000000000-1-k.jsonl").write_text(lines)
        status = main(["postmortem"])
        return status, "".join(capsys.readouterr())

    return run


def places(item):
    """Each container with each of its keys."""
    for key in item if isinstance(item, dict) else range(len(item)):
        yield item, key
        if isinstance(item[key], (dict, list)):
            yield from places(item[key])


@pytest.mark.parametrize("value", [None, "much", [], 1.5])
def test_an_entry_with_a_wrong_field_is_skipped_and_that_is_said(postmortem, value):
    entries = list(map(json.loads, ENTRIES))
    [entry for entry in entries if entry["kind"] == "sample"][-1]["data"]["ram"]["used"] = value

    status, printed = postmortem(entries)

    assert status == 0
    assert "crashed in cell" in printed and "1 damaged entry" in printed


@settings(
    derandomize=True,
    deadline=None,
    max_examples=300,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.data())
def test_no_field_of_any_type_gives_a_traceback(postmortem, data):
    entries = list(map(json.loads, ENTRIES))
    kind = data.draw(st.sampled_from(sorted({entry["kind"] for entry in entries})))
    entry = [entry for entry in entries if entry["kind"] == kind][-1 if kind != "header" else 0]
    container, key = data.draw(st.sampled_from(list(places(entry))))
    container[key] = data.draw(
        st.sampled_from([None, "x", [], {}, [None], True, 0, -1, 1e300, 10**30])
    )

    status, printed = postmortem(entries)

    assert status in (0, 2) and printed


@pytest.mark.parametrize("header", [{"format": 2}, {"format": 2, "pid": {"of": "kernel"}}])
def test_a_later_format_needs_a_newer_nbmem(postmortem, header):
    entries = list(map(json.loads, ENTRIES))
    entries[0]["data"].update(header)

    status, printed = postmortem(entries)

    assert (status, printed.count("\n")) == (2, 1)
    assert "needs a newer nbmem" in printed


def test_a_full_disk_under_json_gets_one_line():
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "nbmem", "postmortem", "--json"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)

    assert done.returncode == 2
    assert done.stderr == "nbmem: cannot write the output: No space left on device\n"
