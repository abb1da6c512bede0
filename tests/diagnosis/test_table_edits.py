"""Edits of statements on frames."""

from nbmem.diagnosis.oom.setup import Setup
from nbmem.diagnosis.oom.table_edits import as_numbers
from nbmem.model.oom import Statement


def test_values_are_edited_only_where_they_are_what_failed():
    def edited(text, *callees):
        statement = Statement(text=text, callees=(*callees, "as_array", "_interleave"))
        return as_numbers(Setup.of([text]), statement, 0)

    assert edited("X = df.values", "values").edits[0].new.endswith('.to_numpy("float32")')
    assert edited("model.fit(df, y.values)", "fit", "__array__", "values") is None
