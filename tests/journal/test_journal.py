import os
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbmem.inquiry import postmortem
from nbmem.journal import store
from nbmem.journal.entries import decode
from nbmem.journal.reader import JournalReader, read_entries, read_identity
from nbmem.journal.writer import JournalWriter
from nbmem.model.cells import CellRecord
from nbmem.model.errors import BadInput
from nbmem.model.life import Identity
from nbmem.model.readings import Ram, Status

KERNEL = Identity(pid=7, kernel_id="k")
VERSION_1 = Path(__file__).with_name("format-1.jsonl")


def sample(seconds, used):
    return "sample", float(seconds), Status(Ram(used, 1000, 10**6)).to_dict()


def test_a_journal_of_format_1_opens_whole():
    entries = list(read_entries(VERSION_1))

    assert len(entries) == len(VERSION_1.read_bytes().splitlines())
    cells = [CellRecord.from_dict(entry.data) for entry in entries if entry.kind == "cell"]
    assert [finding.code for finding in cells[1].findings] == ["grew", "grew"]
    assert cells[1].gpus[0].after == 200 << 20
    assert all(Status.from_dict(entry.data).ram.used for entry in entries if entry.kind == "sample")
    report = postmortem.of_journal(VERSION_1)
    assert (report.cause, report.line, report.holders[0].name) == ("crash", 3, "rows")


def test_a_torn_last_line_is_skipped_and_writing_goes_on_after_it(tmp_path):
    path = tmp_path / "journal"
    JournalWriter(path, KERNEL).append([sample(1, 10), sample(2, 20)])
    path.write_bytes(path.read_bytes()[:-9])
    reader = JournalReader(path)
    assert [entry.kind for entry in reader.read_new()] == ["header", "sample"]

    JournalWriter(path, KERNEL).append([sample(3, 30)])

    assert [(entry.number, entry.kind) for entry in reader.read_new()] == [
        (3, "header"),
        (4, "sample"),
    ]


def test_a_full_journal_keeps_its_peak_its_newest_cells_and_its_readers_place(tmp_path):
    path = tmp_path / "journal"
    writer, reader, seen = JournalWriter(path, KERNEL, max_size=100_000), JournalReader(path), []
    writer.append([("holders", 0.0, [])])

    for second in range(4000):
        writer.append([sample(second, 999 if second == 50 else 1), ("cell", float(second), second)])
        assert path.stat().st_size <= 100_000
        seen += [entry.data for entry in reader.read_new() if entry.kind == "cell"]

    assert seen == list(range(4000))
    kept = list(read_entries(path))
    cells = [entry.data for entry in kept if entry.kind == "cell"]
    assert cells == list(range(cells[0], 4000))
    assert max(entry.data["ram"]["used"] for entry in kept if entry.kind == "sample") == 999
    assert {"holders", "header"} <= {entry.kind for entry in kept}
    assert read_identity(path) == KERNEL
    assert [item.name for item in tmp_path.iterdir()] == ["journal"]


def test_a_deleted_journal_is_begun_again(tmp_path):
    path = tmp_path / "journal"
    writer = JournalWriter(path, KERNEL)
    writer.append([sample(1, 10)])
    path.unlink()

    writer.append([sample(2, 20)])

    assert read_identity(path) == KERNEL


def test_old_journals_are_pruned_and_other_files_are_not(tmp_path):
    def make(name, days):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (0, time.time() - days * 86400))

    for number in range(store.MAX_FILES + 5):
        make(f"{2000 + number:013}-1-k.jsonl", 1)
    make("9000000000000-1-old.jsonl", 15)
    make("0000000000001-1-in-use.jsonl", 0)
    make("notes.jsonl", 400)

    store.prune(tmp_path)

    assert len(store.journals("k", tmp_path)) == store.MAX_FILES - 1
    assert not store.journals("old", tmp_path)
    assert store.journals("in-use", tmp_path)
    assert (tmp_path / "notes.jsonl").exists()


def test_a_later_format_is_named_not_misread(tmp_path):
    path = tmp_path / "journal"
    path.write_bytes(VERSION_1.read_bytes().replace(b'"format":1', b'"format":2'))

    assert read_identity(path) is None
    with pytest.raises(BadInput, match="format 2"):
        list(read_entries(path))


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.data())
def test_any_part_of_a_line_is_the_whole_entry_or_none(data):
    line = data.draw(st.sampled_from(VERSION_1.read_bytes().splitlines()))
    start, end = sorted(data.draw(st.tuples(*[st.integers(0, len(line))] * 2)))

    assert decode(line[start:end]) in (None, decode(line))
