"""`nbmem run NOTEBOOK [--max-ram SIZE] [--max-gpu SIZE] [--report FILE] [--kernel NAME]`."""

import argparse
import asyncio
import os
import sys
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from nbmem.cli import progress
from nbmem.cli.kernel import CellError, Kernel, KernelGone, choose_kernel, start_kernel
from nbmem.cli.notebook_file import CodeCell, NotebookFile, read_notebook
from nbmem.diagnosis.budgets import Needs
from nbmem.inquiry import postmortem
from nbmem.inquiry.report_file import ReportFile
from nbmem.inquiry.samples import samples_in, timeline
from nbmem.journal.reader import JournalReader
from nbmem.model.cells import CellRecord, first_line
from nbmem.model.errors import BadInput
from nbmem.model.holders import Holder
from nbmem.model.life import RunningCell
from nbmem.model.readings import Status
from nbmem.model.report import FORMAT, Report, Sample
from nbmem.model.runs import Failure, Run

_MAX_TRACEBACK_LINES = 40


@dataclass
class _Course:
    """What has been learnt so far."""

    start: Status
    journal: JournalReader
    records: list[CellRecord] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    running: RunningCell | None = None
    failure: Failure | None = None
    end: Status | None = None
    holders: tuple[Holder, ...] = ()


def run(args: argparse.Namespace) -> int:
    notebook = read_notebook(args.notebook)
    report_file = None if args.report is None else _report_file(args.report, notebook.path)
    kernel_name = choose_kernel(notebook, args.kernel)
    course = asyncio.run(_execute(notebook, kernel_name, wants_holders=bool(report_file)))

    needs = Needs(course.start, course.records, course.running, course.samples)
    budgets = [
        *([needs.ram_budget(args.max_ram)] if args.max_ram else []),
        *([needs.gpu_budget(args.max_gpu)] if args.max_gpu else []),
    ]
    result = Run(len(notebook.cells), needs.of_cells, tuple(budgets), course.failure)
    _tell(result)
    if report_file:
        report_file.write(_report(notebook, course, result))
        _tell(f"Wrote {report_file.path}")
    return 0 if result.has_passed else 1


def _tell(what: object) -> None:
    """A reader that has left, as `head` does, changes neither the report nor the exit status."""
    try:
        print(what, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _report_file(name: str, notebook: Path) -> ReportFile:
    if os.path.exists(name) and os.path.samefile(name, notebook):
        raise BadInput(f"the report {name} would overwrite the notebook")
    return ReportFile(name)


def _report(notebook: NotebookFile, course: _Course, result: Run) -> Report:
    points, cells = timeline(course.samples), tuple(course.records)
    name = str(notebook.path)
    return Report(FORMAT, name, time.time(), course.end, points, cells, course.holders, result)


async def _execute(notebook: NotebookFile, kernel_name: str, wants_holders: bool) -> _Course:
    async with start_kernel(kernel_name, notebook.path) as kernel:
        try:
            answer = await kernel.ask("begin")
        except KernelGone:
            raise BadInput(f"the kernel {kernel_name!r} died before the first cell") from None
        course = _Course(Status.from_dict(answer["status"]), JournalReader(Path(answer["journal"])))
        try:
            for done, cell in enumerate(notebook.cells):
                progress.show(done, len(notebook.cells), first_line(cell.source))
                await _run_cell(kernel, cell, done + 1, course)
                if course.failure:
                    break
            if wants_holders:
                answer = await kernel.ask("conclude")
                course.end = Status.from_dict(answer["status"])
                course.holders = tuple(map(Holder.from_dict, answer["holders"]))
        except KernelGone:
            course.failure = course.failure or _death(course)
        finally:
            progress.clear()
    course.samples += samples_in(course.journal.read_new())
    return course


async def _run_cell(kernel: Kernel, cell: CodeCell, count: int, course: _Course) -> None:
    course.running = RunningCell(count, cell.id, cell.source, time.time())
    error = await kernel.run_cell(cell.source)
    record = CellRecord.from_dict(await kernel.ask("measure"))
    # Under `%%capture` an error reaches no client, and only the record tells of it.
    if error is None and record.status == "error":
        error = CellError("an error", "")
    record = replace(record, execution_count=count, cell_id=cell.id, source=cell.source)
    course.records.append(replace(record, status="error") if error else record)
    course.running = None
    # Now, since a long run's journal is thinned.
    course.samples += samples_in(course.journal.read_new())
    if error and not cell.may_fail:
        traceback = "\n".join(error.traceback.splitlines()[-_MAX_TRACEBACK_LINES:])
        findings = tuple(finding for finding in record.findings if finding.severity != "info")
        course.failure = Failure(count, f"raised {error.name}", traceback, findings)


def _death(course: _Course) -> Failure:
    count = len(course.records) + bool(course.running)
    report = postmortem.of_journal(course.journal.path)
    if report is None:
        return Failure(count, "ended the kernel")
    report = replace(report, title=report.title.replace("previous kernel", "kernel"))
    return Failure(count, "was running when the kernel died", postmortem=report)
