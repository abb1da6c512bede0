"""What the code after the failing line needs of the values that a loop has stored."""

import ast
from collections.abc import Iterator

from nbmem.kernel.oom.failing_code import FailingCode, Site, paths_read_in
from nbmem.model.oom import Need

_OF_TENSORS = {"item", "cpu", "numpy", "detach", "tolist", "mean", "sum", "exp", "sqrt", "div"}


def needed_as(path: str, code: FailingCode) -> Need:
    calls = [ast.unparse(call.func) for site in code.user_sites for call in _calls_with(path, site)]
    methods = {name.rpartition(".")[2] for name in calls if "." in name}
    if "backward" in methods:
        return "graphs"
    is_for_torch = any(name.startswith("torch.") and name != "torch.tensor" for name in calls)
    return "tensors" if is_for_torch or methods & _OF_TENSORS else "values"


def _calls_with(path: str, site: Site) -> Iterator[ast.Call]:
    """Yields the later calls that read it, or a variable that is computed from it."""
    names = {path}
    nodes = (n for n in ast.walk(site.nesting[0]) if isinstance(n, (ast.Assign, ast.Call)))
    for node in sorted((n for n in nodes if n.lineno > site.line), key=lambda n: n.lineno):
        if names.isdisjoint(map(ast.unparse, paths_read_in(node))):
            continue
        match node:
            case ast.Assign([ast.Name(name)]):
                names.add(name)
            case ast.Call():
                yield node
