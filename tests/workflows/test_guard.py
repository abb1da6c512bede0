"""The guard on real libraries: it never breaks what would have survived."""

import pytest

pytestmark = pytest.mark.workflows


def test_read_csv_is_stopped_while_its_threads_parse(notebook):
    notebook.run("""
        import pandas as pd
        with open("big.csv", "w") as file:
            file.write("a,b,c,d\\n" + "1,2.5,some_text,7\\n" * 12_000_000)
    """)

    cell = notebook.run('%%memwatch --limit 150MB\ndf = pd.read_csv("big.csv")', check=False)

    assert cell.error in ("GuardMemoryError", "MemoryError")
    notebook.run('total = sum(part.d.sum() for part in pd.read_csv("big.csv", chunksize=10**6))')
    assert notebook.evaluate("int(total)") == 84_000_000


def test_importing_pytorch_finishes_before_the_cell_is_stopped(notebook):
    cell = notebook.run("%%memwatch --limit 100MiB\nimport torch\nwent_on = True", check=False)

    assert cell.error == "GuardMemoryError"
    assert "hit a fault" not in cell.printed
    assert notebook.evaluate("['went_on' in globals(), torch.ones(2).tolist()]") == [False, [1, 1]]
    notebook.run("%nbmem top")


def test_top_works_after_an_interrupted_import_of_pytorch(notebook):
    notebook.run("import sys, torch; kept = torch.ones(10**6); del sys.modules['torch']")

    assert "What holds memory" in notebook.run("%nbmem top").text


def test_joblibs_workers_are_left_alone_once_the_stopped_cell_is_over(notebook):
    notebook.run("""
        import time, joblib, numpy as np
        def work(count):
            rows = []
            for _ in range(count):
                rows.append(np.ones(2**19)); time.sleep(0.01)
            return len(rows)
    """)
    stopped = """
        %%memwatch --limit 200MB
        joblib.Parallel(2)(joblib.delayed(work)(1) for _ in range(4))
        rows = [np.ones(2**19) for _ in range(300)]
    """
    assert notebook.run(stopped, check=False).error == "GuardMemoryError"

    cell = notebook.run("joblib.Parallel(2)(joblib.delayed(work)(60) for _ in range(2))")

    assert cell.result == "[60, 60]"
    assert not notebook.journal("kill")


def test_a_loop_that_halves_its_chunks_after_each_error_finishes(notebook):
    cell = notebook.run("""
        %%memwatch --limit 150MB
        import numpy as np, pandas as pd
        def load(count):
            return [pd.DataFrame(np.ones((4000, 3))) for _ in range(count)]
        count = 32_000
        while True:
            try:
                frames = load(count)
                break
            except MemoryError:
                count //= 2
        len(frames)
    """)

    assert cell.result in ("500", "1000")


def test_get_dummies_overshoots_in_one_call_and_the_card_says_why(notebook):
    notebook.run("import numpy as np, pandas as pd; labels = pd.Series(np.arange(10**5) % 8000)")

    cell = notebook.run("%%memwatch --limit 100MB\nwide = pd.get_dummies(labels)", check=False)

    ram = notebook.last_record()["ram"]
    assert not cell.ok
    assert ram["peak"] - ram["before"] < 300 << 20 or "one call into native code" in cell.text
