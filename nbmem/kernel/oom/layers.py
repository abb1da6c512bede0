"""How large each layer's output is, from the layers' own settings, and how many had run.

Nothing is run. Layers are taken to run in the order in which they were declared, as most do.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from nbmem.heap.libraries import pytorch
from nbmem.heap.safe_inspect import class_dict, class_name, instance_dict
from nbmem.model.oom import Layers

_WIDTHS = ("out_channels", "out_features", "nf", "embedding_dim")
_LEAST_VOCABULARY = 4096


class _Output(NamedTuple):
    layer: object
    width: int
    input_width: int
    positions: float

    @property
    def elements(self) -> float:
        return self.width * self.positions


def read_layers(
    model: object,
    positions: int,
    running: Sequence[object],
    tensors: Iterable[object],
    copied_bytes: int,
) -> Layers | None:
    """`tensors` lead to the graph so far, which has `copied_bytes` for each weight beside it."""
    outputs = list(_outputs(model, positions))
    if not outputs:
        return None
    last = outputs[-1]
    has_logits = len(outputs) > 1 and last.width >= max(_LEAST_VOCABULARY, 4 * last.input_width)
    body = outputs[:-1] if has_logits else outputs
    graph = pytorch.summarise_graph(tensors, model, last.width if has_logits else None)
    is_running = set(map(id, running))
    first_uses = {id(_weight(output.layer)): n for n, output in reversed([*enumerate(outputs)])}
    done = [first_uses[key] for key in graph.parameters & first_uses.keys()]
    done += [n for n, output in enumerate(outputs) if id(output.layer) in is_running]
    done += _before(outputs, running[-1]) if running else [len(outputs)]
    reached = outputs[: max(done, default=0) + 1]
    copies = sum(pytorch.facts_of(w).elements for o in reached if (w := _matrix(o)) is not None)
    blocks, block_input = _blocks(model, body)
    return Layers(
        total=sum(output.elements for output in body),
        reached=sum(output.elements for output in reached[: len(body)]),
        widest=max(output.elements for output in body),
        logits=last.elements if has_logits else 0,
        has_norms=any("Norm" in class_name(type(part)) for part in pytorch.modules_of(model)),
        blocks=blocks,
        block_input=block_input,
        saved=max(0, graph.saved - copies * copied_bytes),
    )


def _outputs(model: object, positions: float) -> Iterator[_Output]:
    channels, is_pooled, areas = 0, True, dict[int, float]()
    is_pooling_unseen = _pools_in_forward(model)
    for layer in pytorch.modules_of(model):
        settings, name = instance_dict(layer), class_name(type(layer))
        width = next((settings[key] for key in _WIDTHS if type(settings.get(key)) is int), 0)
        if "in_channels" in settings and width and _weight(layer) is not None:
            if settings["in_channels"] != channels:  # a shortcut, which starts from earlier
                positions = areas.get(settings["in_channels"], positions)
            elif is_pooling_unseen and not is_pooled and width > channels:
                positions /= 4
            stride = _product(settings.get("stride"))
            positions *= stride if settings.get("transposed") else 1 / stride
            channels, is_pooled, areas[width] = width, stride > 1, positions
            yield _Output(layer, width, settings["in_channels"], positions)
        elif width and pytorch.own_parameters(layer):
            inputs = settings.get("in_features") or settings.get("nx") or width
            if channels and inputs > 8 * channels:  # the image has been flattened
                positions = 1
            yield _Output(layer, width, inputs, positions)
        elif name == "MultiheadAttention":
            yield _Output(layer, 3 * settings["embed_dim"], settings["embed_dim"], positions)
        elif name in ("LSTM", "GRU", "RNN"):
            states = settings["num_layers"] * (1 + settings["bidirectional"]) * 3
            yield _Output(
                layer, settings["hidden_size"] * states, settings["input_size"], positions
            )
        elif name.startswith("Adaptive"):
            positions = 1
        elif "Pool" in name and "stride" in settings and not is_pooling_unseen:
            positions /= _product(settings["stride"], 1 if name.endswith("1d") else 2)
            is_pooled, areas[channels] = True, positions
        elif name.startswith("Upsampl"):
            positions *= _product(settings.get("scale_factor"), 2)


def _pools_in_forward(model: object) -> bool:
    """Whether the notebook's own `forward` pools, by a function or by one layer many times."""
    codes = (class_dict(type(part)).get("forward") for part in pytorch.modules_of(model))
    own = (f.__code__ for f in codes if type(f) is FunctionType and f.__module__ == "__main__")
    return any(name.startswith(("pool", "max_pool", "maxpool")) for c in own for name in c.co_names)


def _product(setting: Any, dimensions: int = 1) -> float:
    if type(setting) in (int, float):
        return float(setting**dimensions) or 1
    return math.prod(setting) if type(setting) in (tuple, list) else 1


def _weight(layer: object) -> object:
    return instance_dict(layer).get("_parameters", {}).get("weight")


def _matrix(output: _Output) -> object:
    return None if "embedding_dim" in instance_dict(output.layer) else _weight(output.layer)


def _before(outputs: Sequence[_Output], innermost: object) -> list[int]:
    """Without a graph, all that is known is that the layers before the running block have run."""
    inside = set(map(id, pytorch.modules_of(innermost)))
    return [n for n, output in enumerate(outputs) if id(output.layer) in inside][:1]


def _blocks(model: object, outputs: Sequence[_Output]) -> tuple[int, float]:
    """Returns how many repeated blocks there are, and the mean size of their inputs."""
    by_layer = {id(output.layer): output for output in outputs}
    firsts = []
    for part in pytorch.modules_of(model):
        if part is model or class_name(type(part)) == "ModuleList":
            children = list(instance_dict(part).get("_modules", {}).values())
            kind, count = next(iter(Counter(map(type, children)).most_common(1)), (None, 0))
            for child in (child for child in children if type(child) is kind and count > 1):
                inner = (by_layer.get(id(layer)) for layer in pytorch.modules_of(child))
                firsts += [output for output in inner if output][:1]
    sizes = [output.input_width * output.positions for output in firsts]
    return len(sizes), sum(sizes) / max(1, len(sizes))
