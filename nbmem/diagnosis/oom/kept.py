"""What a loop leaves behind on the GPU: graphs, results, views, and objects in cycles."""

import ast

from nbmem.diagnosis.oom import rewrites
from nbmem.diagnosis.oom.facts import TensorFacts
from nbmem.diagnosis.oom.plans import larger_gpu
from nbmem.model.findings import Edit, Finding, Remedy
from nbmem.model.holders import as_label
from nbmem.model.oom import Kept
from nbmem.model.sizes import format_size

_VIEWS = "A slice is a view, and keeps the whole tensor that it was taken from."


def kept_finding(kept: Kept, facts: TensorFacts) -> Finding:
    if kept.members in ("graphs", "sum"):
        return _graphs(kept, facts)
    name, size = as_label(kept.name), format_size(kept.size)
    if kept.own_size is not None and kept.own_size * 2 < kept.size:
        title = f"{name} has {format_size(kept.own_size)} of views that keep {size}"
        text = "Copy each with `.clone()` as you store it."
        remedy = _storing(text, kept, ".clone()", kept.size - kept.own_size)
        return Finding("views-kept", title, (_VIEWS,), (remedy,), "error")
    whole = _at_end(kept.size, kept)
    evidence = "It gains one on each turn of the loop"
    evidence += f", and would reach {format_size(whole)}." if whole > kept.size else "."
    text, call, in_ram, loss = "Move each to the CPU as you store it.", ".cpu()", whole, ""
    if kept.members == "trainers":  # two thirds are Adam's moments
        text, call, in_ram = "Store only each one's model, on the CPU.", ".model.cpu()", whole // 3
        loss = ", and drops the optimizers"
    remedies = [_storing(text, kept, call, kept.size, f"takes {format_size(in_ram)} of RAM{loss}")]
    if in_ram > facts.free_ram * (0.9 if kept.turns else 0.5):
        evidence += f" RAM has no room for that either: {format_size(facts.free_ram)} is available."
        text = "Or reduce each result before you store it, or write it to a file."
        remedies = [
            larger_gpu(facts, (facts.failure.allocated or 0) - kept.size + whole),
            Remedy(text),
        ]
    title = f"{name} keeps {kept.count:,} {kept.members} on the GPU: {size}"
    return Finding("results-kept", title, (evidence,), tuple(remedies), "error")


def collected_finding(facts: TensorFacts) -> Finding:
    """The results went with the error, so only the code can tell whether they were views."""
    statement, size = facts.statement.collector, format_size(facts.collected)
    element, inner = rewrites.element_of(statement), rewrites.parse(facts.statement.text)
    result = inner.value if isinstance(inner, ast.Return) else element
    if isinstance(result, ast.Subscript) and isinstance(result.slice, ast.Tuple):
        new = rewrites.with_call_on_element(statement, ".clone()")
        remedy = rewrites.edit("Copy each with `.clone()`.", statement, new, None)
        title = f"The comprehension's results are views that keep {size}"
        return Finding("views-kept", title, (_VIEWS,), (remedy,), "error")
    text = "Move each to the CPU as it is made."
    evidence = "It keeps every result until its last turn."
    is_record = isinstance(result, ast.Call) and ast.unparse(result.func) == _transformer(facts)
    new = None if is_record else rewrites.with_call_on_element(statement, ".cpu()")
    remedy = rewrites.edit(text, statement, new, facts.collected, f"takes over {size} of RAM")
    if facts.collected > facts.free_ram / 2:
        evidence += f" RAM may have no room either: {format_size(facts.free_ram)} is available."
        remedy = Remedy("Reduce each result as it is made, or write it to a file.")
    title = f"The comprehension's results keep {size} on the GPU"
    return Finding("results-kept", title, (evidence,), (remedy,), "error")


def _transformer(facts: TensorFacts) -> str | None:
    """Returns the model's name if what it returns is a record, not a tensor."""
    return facts.work.name if facts.work and facts.work.family == "transformers" else None


def garbage_finding(facts: TensorFacts) -> Finding:
    statement, collect = facts.statement, "import gc; gc.collect()"
    edit = Edit(None, then=collect)
    if statement.loop_start:
        edit = Edit(statement.loop_start, f"{collect}\n{statement.loop_start}")
    who = (
        f"Each `{facts.in_a_cycle}` refers to itself"
        if facts.in_a_cycle
        else "They refer to each other"
    )
    evidence = (
        f"{who}, so only Python's collector can free them. It counts objects, not GPU memory, and "
        "runs too seldom."
    )
    remedy = rewrites.draft("Run `gc.collect()` before each is made.", [edit], facts.garbage)
    title = f"Dropped objects wait in reference cycles with {format_size(facts.garbage)}"
    return Finding("garbage-in-cycles", title, (evidence,), (remedy,), "error")


def _graphs(kept: Kept, facts: TensorFacts) -> Finding:
    is_moved = _at_end(kept.own_size or 0, kept) < facts.free_ram * 0.9
    is_number = kept.is_scalar and kept.needed_as == "values"
    call = ".item()" if is_number else ".detach().cpu()" if is_moved else ".detach()"
    text = f"Keep the {'number' if kept.is_scalar else 'values'} without the graph, with `{call}`."
    remedies = [_storing(text, kept, call, kept.size)]
    if kept.needed_as == "graphs":  # without the graphs, that call would fail or train nothing
        text = (
            "Call `backward()` on each term inside the loop, with `zero_grad()` before the loop, "
            "and keep only the `.detach()`ed values. The gradients add up alike."
        )
        remedies = [Remedy(text, None, kept.size)]
    elif facts.work and facts.work.is_inference:
        code = rewrites.without_gradients(facts.statement.text)
        text = "As this code never calls `backward`, build no graph."
        without = rewrites.edit(text, facts.statement.text, code, kept.size)
        remedies.insert(1 if kept.filled_by else 0, without)
    evidence = (
        f"Each of its {kept.count:,} {'terms' if kept.members == 'sum' else 'tensors'} still has "
        "the activations that were saved for a backward pass."
    )
    title = f"{as_label(kept.name)} keeps autograd graphs that hold {format_size(kept.size)}"
    return Finding("graphs-kept", title, (evidence,), tuple(remedies), "error")


def _at_end(size: int, kept: Kept) -> int:
    return size * max(kept.count, kept.turns or 0) // kept.count


def _storing(text: str, kept: Kept, call: str, returns: int, cost: str | None = None) -> Remedy:
    """Changes what the loop stores, and likewise what the last try has stored."""
    new = kept.filled_by and rewrites.with_call_on_stored_value(kept.filled_by, call, kept.fields)
    each = _converted(call, kept.fields)
    if kept.filled_by and kept.has_mappings and not (new and kept.fields):
        form = f"{{{{key: value{call} for key, value in {{}}.items()}}}}".format
        new, each = rewrites.with_stored_value_changed(kept.filled_by, form), form("item")
    if not new:
        return Remedy(text, None, returns, cost)
    edits, name = [Edit(kept.filled_by, new)], kept.name
    if kept.is_local or kept.is_made_anew:
        pass
    elif kept.members == "sum":
        edits.append(Edit(None, then=f"{name} = float({name})"))
    elif kept.container == "list":
        edits.append(Edit(None, then=f"{name}[:] = [{each} for item in {name}]"))
    elif kept.container == "dict":
        edits.append(Edit(None, then=f"{name}.update({{k: {each} for k, item in {name}.items()}})"))
    return rewrites.draft(text, edits, returns, cost)


def _converted(call: str, fields: tuple[str | int, ...]) -> str:
    """Returns the expression for a stored `item` after the call."""
    form = "float({})" if call == ".item()" else "{}" + call
    if not fields:
        return form.format("item")
    if isinstance(fields[0], str):
        parts = (f"{key!r}: {form.format(f'item[{key!r}]')}" for key in fields)
        return f"{{**item, {', '.join(parts)}}}"
    return f"type(item)({form.format('v')} if i in {fields} else v for i, v in enumerate(item))"
