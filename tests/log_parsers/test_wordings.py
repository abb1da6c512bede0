"""Every family's wordings, as printed and as people paste them."""

import html
import json
import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbmem.inquiry.explain_text import explain_text
from tests.log_parsers.cases import CASES, codes, mistakes, text_of, wrong_words

quick = settings(derandomize=True, deadline=None, max_examples=150, database=None)


def each_line(change):
    return lambda text: "\n".join(map(change, text.split("\n")))


def prefixed(prefix):
    return each_line(lambda line: prefix + line)


wrapped = each_line(lambda line: textwrap.fill(line, 80))

PASTES = {
    "wrapped at words": wrapped,
    "wrapped by a terminal": each_line(
        lambda line: "\n".join(line[at : at + 80] for at in range(0, len(line), 80))
    ),
    "wrapped with backslashes": each_line(
        lambda line: "\\\n".join(line[at : at + 57] for at in range(0, len(line), 57))
    ),
    "quoted after wrapping": lambda text: prefixed("> ")(wrapped(text)),
    "logged after wrapping": lambda text: prefixed("2026-01-01 10:00:00,123 ERROR app: ")(
        wrapped(text)
    ),
    "with a rank": prefixed("[rank0]: "),
    "with a prefix that nobody listed": prefixed("node07 2026/01/01 stderr> "),
    "coloured": each_line(lambda line: f"\x1b[1;31m{line}\x1b[0m"),
    "in Markdown": lambda text: f"I get this:\n```python\n{text}\n```\nAny **idea**?",
    "from a web page": lambda text: f"<pre>{html.escape(text).replace(' ', '&nbsp;')}</pre>",
    "with non-breaking spaces and CRLF": lambda text: text.replace(" ", "\xa0").replace(
        "\n", "\r\n"
    ),
    "inside JSON": lambda text: json.dumps({"error": text}),
    "from Docker's log file": each_line(
        lambda line: json.dumps({"log": line + "\n", "stream": "stderr"}, separators=(",", ":"))
    ),
    "pasted twice": lambda text: f"{text}\n{text}",
}


@pytest.mark.parametrize("id", CASES)
def test_a_message_gets_its_kind_origin_facts_and_cause(id):
    explanation = explain_text(text_of(id))

    assert not mistakes(explanation, CASES[id]["expect"])
    assert not wrong_words(explanation, CASES[id])
    if explanation.kind not in ("snapshot", "none"):
        remedies = [remedy for finding in explanation.findings for remedy in finding.remedies]
        assert [remedy for remedy in remedies if remedy.code != "!nbmem doctor"]
    assert "unknown" not in str(explanation).replace("unknown-", "")


@pytest.mark.parametrize("paste", PASTES)
def test_the_way_it_was_pasted_changes_nothing(paste):
    wrong = {
        id: found
        for id, case in CASES.items()
        if (found := mistakes(explain_text(PASTES[paste](case["text"])), case["expect"]))
    }

    assert not wrong


@quick
@given(st.integers(20, 200), st.sampled_from(["", "# ", "[rank3]: ", "E   "]))
def test_pytorchs_message_may_break_at_any_width(width, prefix):
    case = CASES["torch-others-three-kernels"]
    lines = [case["text"][at : at + width] for at in range(0, len(case["text"]), width)]

    explanation = explain_text("\n".join(prefix + line for line in lines))

    assert not mistakes(explanation, case["expect"])


@quick
@given(st.lists(st.sampled_from(sorted(CASES)), min_size=1, max_size=3), st.data())
def test_damaged_text_is_never_a_crash_nor_a_negative_size(ids, data):
    text = text_of(*ids)
    start = data.draw(st.integers(0, len(text)))
    junk = data.draw(st.text(max_size=8) | st.sampled_from(["0", "9" * 40, "...", ",,", "\n"]))
    text = text[:start] + junk + text[start + data.draw(st.integers(0, 60)) :]

    explanation = explain_text(text)

    assert all(0 <= size < 2**63 for size in explanation.facts.values())
    assert str(explanation) and json.dumps(explanation.to_dict())


@pytest.mark.parametrize("figure", ["0", "9" * 30])
def test_absurd_figures_are_never_a_crash(figure):
    for case in CASES.values():
        text = "".join(figure if c in "123456789" else c for c in case["text"])

        assert str(explain_text(text))


def test_a_kill_after_a_caught_gpu_error_is_what_ended_the_job():
    explanation = explain_text(text_of("torch-colab-t4-full", "slurm-oom-kill-cgroup"))

    assert (explanation.kind, explanation.origin) == ("oom_kill", "slurm")
    assert "also has this from PyTorch" in str(explanation)


def test_exit_code_137_does_not_hide_the_error_before_it():
    explanation = explain_text(text_of("torch-colab-t4-full", "k8s-exit-137-jupyter"))

    assert explanation.causes[0] == "live_tensors"


@pytest.mark.parametrize(
    ("id", "code", "advice"),
    [
        ("torch-lone-process-fragmented", "fragmentation", "expandable_segments:True"),
        ("torch-other-process-gpu1", "other-processes", "pid 2290817 holds 67.7 GiB"),
        ("torch-reserved-mostly-outside", "other-processes", "cannot tell other processes"),
        ("torch-non-framework-preallocated", "non-framework", "XLA_PYTHON_CLIENT_PREALLOCATE"),
        ("torch-21-fraction-not-printed", "failed-with-memory-free", "memory_fraction"),
        ("torch-cublas-alloc-failed", "no-room-for-library", "nvidia-smi"),
        ("tf-shape-gpu1", "cause-not-in-text", "If 96 is the batch size"),
        ("jax-tpu-hbm", "program-too-large", "shrink to 72%"),
        ("jax-tpu-vmem", "program-too-large", "block or chunk size"),
        ("jax-tpu-buffer-bare", "too-large-for-gpu", "batch for each core"),
        ("vllm-free-on-startup", "startup-share", "gpu_memory_utilization=0.15"),
        ("vllm-kv-cache-tokens", "kv-cache-too-small", "max_model_len=21488"),
        ("cupy-limit", "pool-limit", "CUPY_GPU_MEMORY_LIMIT"),
        ("tf-pinned-host", "pinned-memory", "not GPU memory"),
        ("numpy-no-size", "ram-refused", "sparse"),
        ("python-errno-12", "commit-refused", "ulimit -v"),
        ("torch-dataloader-bus-error", "small-shm", "--shm-size"),
        ("torch-dataloader-killed", "killed-by-signal", "num_workers"),
        ("slurm-exceeded-limit-kib", "job-limit", "Its limit is 48.0 GiB"),
        ("k8s-oomkilled-describe", "container-limit", "resources.limits.memory"),
        ("ray-task-killed", "node-low-on-ram", "need not be the culprit"),
        ("dask-budget-restart", "worker-budget", "smaller chunks"),
    ],
)
def test_the_first_finding_fits_the_failure(id, code, advice):
    explanation = explain_text(text_of(id))

    assert codes(explanation)[0] == code
    assert advice in str(explanation.findings[0])


def test_a_card_full_of_tensors_gets_none_of_the_stock_tips():
    full = [case for case in CASES.values() if case["expect"].get("causes") == ["live_tensors"]]

    for case in full:
        text = str(explain_text(case["text"]))
        assert not any(tip in text for tip in ("empty_cache", "ALLOC_CONF", "swap")), case["id"]
    assert len(full) > 10
