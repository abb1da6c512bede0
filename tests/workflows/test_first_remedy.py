"""Do what the card says first, run the cell again, and it works."""

import re

import pytest

from tests.rigs.notebook import SIMGPU, Notebook
from tests.workflows import (
    gpu_failures,
    later_gpu_failures,
    later_loop_failures,
    later_ram_failures,
    later_stack_failures,
    ram_failures,
)
from tests.workflows.driver import Attempt, Failure

pytestmark = pytest.mark.workflows

ON_GPU = gpu_failures.THROUGH_A_STACK | gpu_failures.PLAIN
LATER = later_gpu_failures.LATER | later_loop_failures.LATER | later_stack_failures.LATER
ALLOCATED, PEAK = "torch.cuda.memory_allocated()", "torch.cuda.max_memory_allocated()"
HELD = ("graphs-kept", "views-kept", "earlier-models", "logits-gathered", "garbage-in-cycles")
RESET = """
import torch; torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
%reset -f
%nbmem free
"""


@pytest.fixture(scope="module")
def on_a_gpu_of(tmp_path_factory):
    """Kernels are shared, since importing these libraries takes longer than any case."""
    kernels = {}

    def fresh(capacity):
        if capacity not in kernels:
            folder = tmp_path_factory.mktemp("gpu")
            launcher = [SIMGPU, "--state", folder / "card", "--capacity", capacity, "--"]
            kernels[capacity] = Notebook(folder, launcher=launcher)
            kernels[capacity].run("%config NbMem.ram_limit = '6GiB'")  # bounds what is parked
        kernels[capacity].run(RESET)
        kernels[capacity].run(gpu_failures.PRELUDE)
        return kernels[capacity]

    yield fresh
    for notebook in kernels.values():
        notebook.close()


def _cases(first, later):
    marks = dict.fromkeys(later, pytest.mark.exhaustive)
    return [pytest.param(f, id=n, marks=marks.get(n, ())) for n, f in (first | later).items()]


@pytest.mark.gpu
@pytest.mark.parametrize("failure", _cases(ON_GPU, LATER))
@pytest.mark.sampled(every=6)
def test_on_a_gpu(on_a_gpu_of, failure):
    attempt = Attempt(on_a_gpu_of("15GiB"), failure)
    finding = attempt.first_finding()
    print(attempt.runs[-1].text)
    assert finding["code"] == failure.code

    rerun = attempt.apply(finding["remedies"][0])

    assert rerun.ok, rerun.text or rerun.traceback


SUMMED = """
model = build(AutoModelForSequenceClassification, BertConfig())
# %%
total = 0
for batch in DataLoader(rows(256, 256, 0), batch_size=16):
    total += model(**{k: v.cuda() for k, v in batch.items()}).loss
mean = total / 16
mean.backward()
"""


@pytest.mark.gpu
def test_a_sum_that_is_later_differentiated_is_not_turned_into_a_number(on_a_gpu_of):
    finding = Attempt(on_a_gpu_of("15GiB"), Failure("graphs-kept", SUMMED)).first_finding()

    assert finding["code"] == "graphs-kept"
    assert finding["remedies"][0]["text"].startswith("Call `backward()` on each term")
    assert not any(".item()" in (remedy["code"] or "") for remedy in finding["remedies"])


def _advice(notebook, failure):
    attempt = Attempt(notebook, failure)
    remedy = attempt.first_finding()["remedies"][0]
    print(attempt.runs[-1].text)
    return remedy, remedy["in_cell"] and attempt.number_of(remedy["in_cell"]), attempt


BATCHES = {name: case for name, case in ON_GPU.items() if case.code == "batch-too-large"}


@pytest.mark.gpu
@pytest.mark.exhaustive
@pytest.mark.parametrize("failure", BATCHES.values(), ids=BATCHES)
def test_an_advised_batch_is_at_least_half_of_the_largest(on_a_gpu_of, failure):
    remedy, _, attempt = _advice(on_a_gpu_of("15GiB"), failure)
    rows = int(re.search(r"batch of ([\d,]+)", remedy["text"])[1].replace(",", ""))
    place = rf'(?i)(batch_size"?(=|: | = )|randn\(|zeros\(){rows}\b'
    code, count = re.subn(place, rf"\g<1>{2 * rows + 1}", remedy["code"])

    assert count
    assert attempt.apply({**remedy, "code": code}).error == "OutOfMemoryError"


STEPS = {name: case for name, case in ON_GPU.items() if case.code not in HELD}


@pytest.mark.gpu
@pytest.mark.exhaustive
@pytest.mark.parametrize("failure", STEPS.values(), ids=STEPS)
def test_what_a_change_saves_is_the_fall_in_the_peak_on_a_larger_gpu(on_a_gpu_of, failure):
    remedy, number, _ = _advice(on_a_gpu_of("15GiB"), failure)
    notebook = on_a_gpu_of("400GiB")
    notebook.run("torch.cuda.reset_peak_memory_stats()")
    Attempt(notebook, failure)
    before = notebook.evaluate(PEAK)
    cells = failure.cells
    if remedy["replaces"]:
        cells[number] = cells[number].replace(remedy["replaces"], remedy["code"])
    else:
        cells.insert(-1, remedy["code"])
    on_a_gpu_of("400GiB").run("torch.cuda.reset_peak_memory_stats()")
    for cell in cells:
        notebook.run(cell)
    saved = before - notebook.evaluate(PEAK)

    print(f"peak {before / 2**30:.1f} GiB, saved {saved / 2**30:.1f} GiB")
    assert remedy["returns"] in (None, pytest.approx(saved, rel=0.25))


KEPT = {name: case for name, case in ON_GPU.items() if case.code in HELD[:3]}


@pytest.mark.gpu
@pytest.mark.exhaustive
@pytest.mark.parametrize("failure", KEPT.values(), ids=KEPT)
def test_what_was_kept_comes_back(on_a_gpu_of, failure):
    remedy, _, attempt = _advice(notebook := on_a_gpu_of("15GiB"), failure)
    before = notebook.evaluate(ALLOCATED)

    notebook.run(remedy["code"]) if remedy["action"] else attempt.apply(remedy)

    assert remedy["returns"] == pytest.approx(before - notebook.evaluate(ALLOCATED), rel=0.25)


@pytest.mark.parametrize("failure", _cases(ram_failures.FAILURES, later_ram_failures.LATER))
@pytest.mark.sampled(every=4)
def test_in_ram(notebook, failure):
    notebook.run(ram_failures.PRELUDE)
    notebook.run(f"%config NbMem.ram_limit = {notebook.resident() + ram_failures.ROOM}")
    attempt = Attempt(notebook, failure)
    finding = attempt.first_finding()
    print(attempt.runs[-1].text)
    assert failure.code in notebook.last_codes()[:2]  # the guard's own finding comes before it

    rerun = attempt.apply(finding["remedies"][0])

    assert rerun.ok, rerun.text or rerun.traceback
