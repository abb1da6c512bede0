"""Runs a notebook until its last cell fails, and applies a remedy by its fields alone."""

from typing import NamedTuple


class Failure(NamedTuple):
    code: str
    source: str

    @property
    def cells(self):
        return [cell.strip("\n") for cell in self.source.split("# %%\n")]


class Attempt:
    def __init__(self, notebook, failure):
        self.notebook = notebook
        self.cells = failure.cells
        self.runs = [self._run(number) for number in range(len(self.cells))]
        assert all(cell.ok for cell in self.runs[:-1]), [cell.traceback for cell in self.runs]

    def first_finding(self):
        assert not self.runs[-1].ok, "the cell did not fail"
        explanation = self.notebook.evaluate("nbmem.explain().to_dict()")
        assert explanation["execution_count"] == self.runs[-1].reply["execution_count"]
        return explanation["findings"][0]

    def number_of(self, execution_count):
        return [cell.reply["execution_count"] for cell in self.runs].index(execution_count)

    def apply(self, remedy, number=None):
        """Returns the failed cell's rerun. `number` is the cell to edit, in another attempt."""
        last = len(self.cells) - 1
        if remedy["replaces"]:
            number = self.number_of(remedy["in_cell"]) if number is None else number
            assert self.cells[number].count(remedy["replaces"]) == 1
            self.cells[number] = self.cells[number].replace(remedy["replaces"], remedy["code"])
            if number != last:
                edited = self._run(number)
                assert edited.ok, edited.traceback
        else:
            self.notebook.run(remedy["code"])
        return self._run(last)

    def _run(self, number):
        return self.notebook.run(self.cells[number], check=False, cell_id=f"{id(self)}-{number}")
