"""Pixels: Pillow's images and matplotlib's canvases."""

from typing import Any

from nbmem.heap.parts import Buffer, TypeReader
from nbmem.heap.safe_inspect import class_name, instance_dict
from nbmem.model.tally import RAM

# Pillow pads every other mode to four bytes.
_PIXEL_SIZES = {"1": 1, "L": 1, "P": 1, "I;16": 2, "I;16L": 2, "I;16B": 2, "I;16N": 2}


def _pixels(image: object) -> list[Buffer]:
    stored = instance_dict(image)
    core = stored.get("_im", stored.get("im"))
    if class_name(type(core)) != "ImagingCore":  # not yet decoded, or closed
        return []
    width, height = core.size
    return [Buffer.owned_by(core, RAM, width * height * _PIXEL_SIZES.get(core.mode, 4))]


def _describe_image(image: object) -> str:
    stored = instance_dict(image)
    return f"{stored['_size']} {stored.get('_mode', stored.get('mode'))}"


def _canvas(renderer: Any) -> list[Buffer]:
    native = instance_dict(renderer)["_renderer"]
    with memoryview(native) as pixels:
        return [Buffer.owned_by(native, RAM, pixels.nbytes)]


READERS = {
    "Image": TypeReader(
        _pixels, _describe_image, lambda image: sum(b.size for b in _pixels(image))
    ),
    "RendererAgg": TypeReader(_canvas),
}
