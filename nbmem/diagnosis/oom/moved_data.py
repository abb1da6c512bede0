"""A whole data set that is moved to the GPU, where only a batch is needed at a time."""

import ast
import re

from nbmem.diagnosis.oom import rewrites
from nbmem.diagnosis.oom.facts import TensorFacts
from nbmem.diagnosis.oom.plans import promise
from nbmem.model.findings import Edit, Finding
from nbmem.model.sizes import format_size

_LEAST_ROWS = 1000
_LARGE = 0.5  # of the room
_DEVICE = re.compile(r"(?i)cuda|device|\bdev\b")


def moved_data_set(facts: TensorFacts) -> Finding | None:
    statement, size = facts.statement, facts.failure.requested or 0
    rows = max((operand.shape[0] for operand in statement.operands), default=0)
    if facts.work or size < facts.room * _LARGE or rows < _LEAST_ROWS:
        return None
    match rewrites.parse(statement.text):
        case ast.Assign(
            [ast.Name(name)], ast.Call(ast.Attribute(data, "to" | "cuda" as how)) as call
        ):
            move = ast.unparse(ast.Call(ast.Name(f".{how}"), call.args, call.keywords))
        case _:
            return None
    if not _DEVICE.search(move):
        return None
    edits = [Edit(statement.text, f"{name} = {ast.get_source_segment(statement.text, data)}")]
    uses = [text for text in statement.later if re.search(rf"\b{name}\b", text)]
    sliced = [Edit(text, rewrites.with_suffix_on_parts(text, name, move)) for text in uses]
    if all(edit.new for edit in sliced):
        edits += [edit for edit in sliced if edit.new != edit.old]
    elif not any(move in text for text in statement.later if rewrites.is_loop(text)):
        edits = []  # its batches would stay on the CPU
    text = f"Keep it in RAM, and move each batch with `{move}` as you use it."
    remedy = rewrites.draft(text, edits, promise(facts, size), "the results stay the same")
    evidence = f"Its {rows:,} rows take {format_size(size)}. A step needs only its own batch there."
    title = f"All of `{name}` is moved to the GPU at once"
    return Finding("whole-data-set", title, (evidence,), (remedy,), "error")
