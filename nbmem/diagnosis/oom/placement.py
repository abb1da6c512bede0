"""Remedies that change where, or in what form, things are put: another GPU, smaller weights."""

import re

from nbmem.diagnosis.oom import rewrites
from nbmem.diagnosis.oom.facts import TensorFacts
from nbmem.diagnosis.oom.plans import larger_gpu, promise
from nbmem.diagnosis.oom.setup import Setup
from nbmem.model.findings import Edit, Remedy
from nbmem.model.oom import Work
from nbmem.model.sizes import GIB, format_size

_LOADERS = "from_pretrained|from_config"


def expandable_segments(facts: TensorFacts) -> Remedy | None:
    setter = facts.tools.allocator_setter
    if not setter or facts.failure.expandable_segments:
        return None
    text = "Let the allocator's segments grow in place, so that freed blocks join up."
    cost = "the results stay the same"
    return rewrites.draft(
        text, [Edit(None, then=f'import torch\n{setter}("expandable_segments:True")')], None, cost
    )


def on_spare_gpu(facts: TensorFacts, need: int) -> list[Remedy]:
    spare, work = facts.spare, facts.work
    if not spare or spare.free - GIB // 2 < need * 1.1 or (work and work.stack != "plain"):
        return []
    lines = [f"torch.cuda.set_device({spare.ordinal})"]
    is_new_model = work and work.stage in ("building", "moving")
    for name, family in sorted(
        () if is_new_model else spare.to_move, key=lambda item: item[1] == "optimizer"
    ):
        if family in ("model", "tensor"):
            lines.append(f"{name} = {name}.cuda()")
        elif family == "optimizer":
            lines.append(f"{name}.load_state_dict({name}.state_dict())")
    setup = Setup.of(facts.setup)
    numbered = rf"cuda:(?!{spare.ordinal})\d"
    renumbered = setup.changed(
        lambda text: (
            re.sub(numbered, f"cuda:{spare.ordinal}", text) if re.search(numbered, text) else None
        ),
        everywhere=True,
    )
    text = f"Use `cuda:{spare.ordinal}`, which has {format_size(spare.free)} free."
    cost = "its inputs must go there too" if is_new_model else "the results stay the same"
    edits = (renumbered or setup).before("\n".join(lines)).edits
    return [rewrites.draft(text, edits, None, cost)]


def smaller_weights(facts: TensorFacts, work: Work, size: int) -> tuple[Remedy, ...]:
    """Returns the remedies for weights that do not fit; first those that are enough."""
    taken = (facts.failure.allocated or 0) - (
        facts.released if work.stage == "building" else work.present
    )
    room = facts.room - (taken if size < facts.room else 0)
    setup = Setup.of([facts.statement.text, *facts.setup])
    enough, short = on_spare_gpu(facts, size), list[Remedy]()
    if not work.is_half:
        changed = _in_half_precision(setup, facts, work)
        text = f"Keep the weights in half precision, in {format_size(size // 2)}."
        saving = promise(facts, size / 2) if work.weights else None
        remedy = rewrites.draft(text, changed.edits, saving, "changes the results slightly")
        (enough if size / 2 < room else short).append(remedy)
    spread = setup.with_keywords("from_pretrained", device_map='"auto"')
    if spread and facts.spare and size < (room + facts.spare.free) * 0.9:
        enough.append(rewrites.draft("Spread it over the GPUs.", spread.edits, None, "slower"))
    config = "BitsAndBytesConfig(load_in_4bit=True)"
    if quantised := setup.with_keywords("from_pretrained", quantization_config=config):
        small, has_package = (
            size // (3 if work.is_half else 6),
            "bitsandbytes" in facts.tools.packages,
        )
        edits = quantised.before("from transformers import BitsAndBytesConfig").edits
        cost = "changes the results" + ", and needs bitsandbytes" * (not has_package)
        text = f"Load it in 4 bits, in about {format_size(small)}."
        remedy = rewrites.draft(text, edits, promise(facts, size - small), cost)
        (enough if small < room else short).append(remedy)
    least = size if work.is_half else size // 2
    return (*(enough or [larger_gpu(facts, facts.room - room + least)]), *short)


def _in_half_precision(setup: Setup, facts: TensorFacts, work: Work) -> Setup:
    dtype = "torch.bfloat16" if facts.tools.has_bfloat16 else "torch.float16"
    if work.stage == "moving":
        call = ".bfloat16()" if facts.tools.has_bfloat16 else ".half()"
        if cast := setup.changed(
            lambda text: rewrites.with_call_before(text, ("cuda", "to"), call)
        ):
            return cast
    loaded = setup.with_keywords(_LOADERS, **{facts.tools.dtype_keyword: dtype})
    default = f"torch.set_default_dtype({dtype})\n{{}}\ntorch.set_default_dtype(torch.float32)"
    return loaded or setup.at(facts.statement.text, default.format) or setup
