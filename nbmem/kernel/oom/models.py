"""The PyTorch model, optimizer and batch of the failing code."""

import ast
import itertools
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nbmem.heap.describe import first_members
from nbmem.heap.libraries import pytorch
from nbmem.heap.safe_inspect import class_name, instance_dict, is_a
from nbmem.kernel.holders import cell_source
from nbmem.kernel.oom.failing_code import FailingCode, Site, paths_read_in, shape_of
from nbmem.model.oom import Batch, Optimizer, Stage, Work

_TRAINS = re.compile(r"\bbackward\(|\.step\(|autograd\.grad\(|\.fit\(|\.train\(\)")
_NO_GRAPH = re.compile(r"no_grad|inference_mode|set_grad_enabled")
_PREDICTS = re.compile(r"(?i)pred|test|eval|valid|\bval|_val|infer|embed")
_IS_A_SET = re.compile(r"(?i)test|val|train|all|full|data")
_BATCH_SETTING = re.compile(r"(?i)batch|^bsz?$|^b$")
_STATE_COPIES = {
    **dict.fromkeys(["Adam", "AdamW", "NAdam", "RAdam", "Adamax", "Adadelta", "Rprop"], 2),
    **dict.fromkeys(["RMSprop", "Adagrad", "ASGD", "Muon"], 1),
}


def is_model(value: object) -> bool:
    return is_a(value, sys.modules["torch"].nn.Module)


def caller_of(code: FailingCode) -> Site | None:
    """The user's innermost frame that is outside the model."""
    outside = None
    for site in code.user_sites:
        if outside and is_model(site.local_names.get("self")):
            break
        outside = site if site.statement or not outside else outside
    return outside


def read_work(
    code: FailingCode, caller: Site, inputs: Sequence[str], in_use: set[str]
) -> Work | None:
    stage, running = _stage(code), [s.local_names.get("self") for s in code.sites]
    layers = list(filter(_has_weights, running))
    call = _model_call(caller, layers[0] if layers else None)
    model = layers[0] if layers else call and caller.look_up(call.func)
    optimizer = _optimizer_of(model, [*running, *caller.names.values()])
    is_in_statement = call and caller.statement and call in ast.walk(caller.statement)
    # Outside any model, only a loop around one or a failure in its arguments makes it the work.
    if model is None or not (layers or stage != "forward" or caller.loops or is_in_statement):
        return None
    sizes = pytorch.parameter_sizes(model)
    return Work(
        name=_name_of(model, caller.names),
        stage=stage,
        weights=sizes.total,
        trainable=sizes.trainable,
        is_half=sizes.is_half,
        is_inference=stage == "forward" and _is_inference(code, caller, model, optimizer),
        builds_graph=sizes.trainable > 0 and not _is_without_graph(code),
        progress=_progress(model, [*filter(is_model, running)]) if stage == "forward" else 1.0,
        optimizer=optimizer and _describe(optimizer, caller.names, code),
        batch=_batch(code, caller, model, call, inputs, in_use),
    )


def _stage(code: FailingCode) -> Stage:
    entered = {site.function for site in code.sites if not site.is_users}
    if "_apply" in entered:
        return "moving"
    if entered & {"backward", "_engine_run_backward"}:
        return "backward"
    optimizer = sys.modules["torch"].optim.Optimizer
    is_stepping = any(is_a(site.local_names.get("self"), optimizer) for site in code.sites)
    return "step" if is_stepping else "forward"


def _model_call(caller: Site, model: object) -> ast.Call | None:
    """The nearest call of a model with weights: in the statement, its loop, or its function."""
    last_line = getattr(caller.statement, "end_lineno", caller.line)
    nodes = (node for scope in reversed(caller.nesting) for node in ast.walk(scope))
    for call in (node for node in nodes if isinstance(node, ast.Call) and node.lineno <= last_line):
        callee = caller.look_up(call.func)
        if _has_weights(callee) and (model is None or callee is model):
            return call
    return None


def _has_weights(value: object) -> bool:
    return is_model(value) and bool(pytorch.parameters_of(value))


def _name_of(value: object, names: Mapping[str, object]) -> str | None:
    found = (name for name, item in names.items() if item is value)
    return next((name for name in found if name[:1] != "_" and name != "self"), None)


def _optimizer_of(model: object, candidates: list[object]) -> Any:
    own = set(map(id, pytorch.parameters_of(model))) if model is not None else set()
    for candidate in candidates:
        if is_a(candidate, sys.modules["torch"].optim.Optimizer):
            groups = instance_dict(candidate).get("param_groups", ())
            if any(id(parameter) in own for group in groups for parameter in group["params"]):
                return candidate
    return None


def _describe(optimizer: object, names: Mapping[str, object], code: FailingCode) -> Optimizer:
    kind, group = class_name(type(optimizer)), instance_dict(optimizer)["param_groups"][0]
    copies = int(bool(group.get("momentum"))) if kind == "SGD" else _STATE_COPIES.get(kind)
    return Optimizer(
        _name_of(optimizer, names),
        kind,
        None if copies is None else copies + bool(group.get("amsgrad")),
        group["lr"] if type(group.get("lr")) is float else None,
        any(site.function.startswith("_multi_tensor") for site in code.sites),
    )


def _is_inference(code: FailingCode, caller: Site, model: object, optimizer: object) -> bool:
    libraries = (site.function for site in code.sites if not site.is_users)
    nearest = caller.text_of(caller.loops[-1]) if caller.loops else _scope_text(caller)
    if instance_dict(model).get("training") is False:
        return not _TRAINS.search(nearest)
    if any(re.search("train|fit", name) for name in libraries):
        return False
    if any(_TRAINS.search(_scope_text(site)) for site in code.user_sites):
        return False
    return optimizer is None or bool(_PREDICTS.search(f"{caller.function} {nearest}"))


def _is_without_graph(code: FailingCode) -> bool:
    """The mode itself was restored as the error unwound."""
    if any(site.function == "decorate_context" for site in code.sites):
        return True
    blocks = (
        node for site in code.user_sites for node in site.nesting if isinstance(node, ast.With)
    )
    return any(_NO_GRAPH.search(ast.unparse(item)) for block in blocks for item in block.items)


def _scope_text(site: Site) -> str:
    return site.text_of(site.nesting[0]) or site.source


def _progress(model: object, running: list[object]) -> float:
    """Estimates how far the forward pass got: layers are mostly declared in running order."""
    if not running:
        return 1.0
    layers = [part for part in pytorch.modules_of(model) if not instance_dict(part).get("_modules")]
    inside = set(map(id, pytorch.modules_of(running[-1])))
    reached = [position for position, layer in enumerate(layers, 1) if id(layer) in inside]
    # Between a block's own layers the place is not known, and early is the safer guess.
    return reached[len(reached) // 4] / len(layers) if reached else 0.5


def _batch(
    code: FailingCode,
    caller: Site,
    model: object,
    call: ast.Call | None,
    inputs: Sequence[str],
    in_use: set[str],
) -> Batch | None:
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)] if call else []
    named = [(path, caller.look_up(path)) for node in arguments for path in paths_read_in(node)]
    shapes = (shape_of(value) for value in [*_inputs(code, model), *(value for _, value in named)])
    rows = next((shape[0] for shape in shapes if shape and len(shape) > 1), None)
    if not rows or rows < 2:
        return None
    numbers = (name for name, value in caller.names.items() if type(value) is int and value == rows)
    setting = next(filter(_BATCH_SETTING.search, numbers), None)
    whole = [(path, value) for path, value in named if (shape_of(value) or (0,))[0] == rows]
    data_set = _data_set(code, rows) if whole and not setting else None
    if data_set is None or call is None:
        passed_by, loader = (
            _passed_by(code, caller, setting),
            _loader_statement(code, rows, inputs, in_use),
        )
        return Batch(rows, setting=setting, passed_by=passed_by, loader=loader)
    argument = ast.unparse(whole[0][0]) if len(whole) == 1 else None
    return Batch(
        rows, data_set, caller.text_of(call), argument, is_result_used=_is_result_used(caller, call)
    )


def _passed_by(code: FailingCode, caller: Site, name: str | None) -> str | None:
    count = caller.code.co_argcount + caller.code.co_kwonlyargcount
    if name not in caller.code.co_varnames[:count]:
        return None
    if caller.global_names.get(name) is caller.local_names.get(name):
        return None  # most likely that global was passed
    calls = (outer for outer, inner in itertools.pairwise(code.user_sites) if inner is caller)
    return next((site.text_of(site.statement) for site in calls), "")


def _inputs(code: FailingCode, model: object) -> Iterator[object]:
    for site in code.sites:
        if site.local_names.get("self") is model and site.function.endswith("call_impl"):
            for value in first_members(site.local_names.get("args"), 5):
                yield from [value, *first_members(value, 5)]
            yield from first_members(site.local_names.get("kwargs"), 5)


def _loader_statement(
    code: FailingCode, rows: int, inputs: Sequence[str], in_use: set[str]
) -> str | None:
    loader = sys.modules["torch"].utils.data.DataLoader
    values = code.user_sites[0].global_names
    loaders = {name for name in in_use if is_a(values.get(name), loader)}
    names = {name for name in loaders if instance_dict(values[name]).get("batch_size") == rows}
    for source in (text for text in reversed(inputs) if any(name in text for name in names)):
        for node in cell_source.parse(source).body:
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) in names:
                return ast.unparse(node)
    return None


def _data_set(code: FailingCode, rows: int) -> str | None:
    """A global of that length which a failing statement names, and no loop around it assigns."""
    for site in code.user_sites:
        in_loops = (node for loop in site.loops for node in ast.walk(loop))
        turning = {
            n.id for n in in_loops if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)
        }
        for path in paths_read_in(site.statement) if site.statement else ():
            name = ast.unparse(path)
            root = re.split(r"\W", name)[0]
            is_fixed = root not in turning and root not in site.local_names
            is_long = rows >= 1000 or (rows >= 200 and _IS_A_SET.search(name))
            if is_fixed and is_long and (shape_of(site.look_up(path)) or (0,))[0] == rows:
                return name
    return None


def _is_result_used(caller: Site, call: ast.Call) -> bool:
    statement = caller.statement
    if not isinstance(statement, ast.Assign) or statement.value is not call:
        return True
    later = "\n".join(caller.source.splitlines()[statement.end_lineno :])
    return bool(re.search(rf"\b{re.escape(ast.unparse(statement.targets[0]))}\b", later))
