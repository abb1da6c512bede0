import pytest

from tests.rigs.notebook import wait_until


@pytest.fixture
def answering():
    """Waits until a cell's record has the cluster's figures, which a busy machine may delay."""

    def wait(notebook):
        def has_figures():
            notebook.run("pass")
            return any(use["after"] is not None for use in notebook.last_record()["clusters"])

        wait_until(has_figures, 30)

    return wait


@pytest.fixture
def flags(answering):
    """Runs a cell and returns its findings. If the answer came too late, the next cell has them."""

    def run(notebook, source):
        answering(notebook)
        count = notebook.evaluate("len(nbmem.history())")
        notebook.run(source)
        answering(notebook)
        records = notebook.evaluate(f"[record.to_dict() for record in nbmem.history()[{count}:]]")
        return [finding for record in records for finding in record["findings"]]

    return run
