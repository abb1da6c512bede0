"""The other passes through a model whose graphs are alive together with the one that failed."""

import ast
from collections.abc import Iterator, Sequence

from nbmem.heap.libraries import pytorch
from nbmem.kernel.oom.failing_code import FailingCode, Site


def repeated_weights(code: FailingCode, running: Sequence[object]) -> float:
    """Returns the bytes of weights that the step goes through again, as for a pair of views.

    `running` are the modules that had been entered, outermost first.
    """
    extra = 0.0
    for site in {id(site.statement): site for site in code.user_sites}.values():
        calls = [*_calls_until_backward(site)]
        is_inside = any(site.local_names.get("self") is module for module in running)
        for module in {id(module): module for module in running}.values():
            own = [call for call in calls if site.look_up(call.func) is module]
            if len(own) > 1:
                # Inside the model, the graph that was measured has the earlier passes too.
                measured = sum(call.lineno < site.line for call in own) * is_inside + 1
                extra += pytorch.parameter_sizes(module).total * max(0, len(own) / measured - 1)
    return extra


def _calls_until_backward(site: Site) -> Iterator[ast.Call]:
    """Yields the calls of the simple statements around the failing one, between two `backward`s."""
    around = site.nesting[-2] if site.statement else None
    blocks = (getattr(around, name, []) for name in ("body", "orelse"))
    stretch: list[ast.stmt] = []
    for statement in next((block for block in blocks if site.statement in block), []):
        stretch.append(statement)
        if "backward(" in site.text_of(statement):
            if site.statement in stretch:
                break
            stretch = []
    simple = (statement for statement in stretch if not hasattr(statement, "body"))
    yield from (node for part in simple for node in ast.walk(part) if isinstance(node, ast.Call))
