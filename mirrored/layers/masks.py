"""Mask propagation. A mask is attached to its tensor, and reaches `call` as `mask` or `<argument>_mask`."""

from typing import Any

from mirrored import tree
from mirrored.graph.elementwise import cast
from mirrored.graph.shapes import identity, reshape
from mirrored.graph.tensor import Tensor
from mirrored.layers.arguments import Arguments


def masks_of(nest: Any) -> Any:
    """A nest of masks, or None if no tensor has one."""
    masks = tree.map_structure(lambda leaf: leaf.mask if isinstance(leaf, Tensor) else None, nest)
    return masks if any(mask is not None for mask in tree.flatten(masks)) else None


def pass_masks(arguments: Arguments) -> Any:
    """Fill in the mask parameters that the caller left out, and return the mask of the inputs."""
    names = arguments.defaults
    sources = {f"{name}_mask": arguments[name] for name in names} | {"mask": arguments.first}
    for parameter, value in sources.items():
        if parameter in names and arguments[parameter] is None and (mask := masks_of(value)) is not None:
            arguments[parameter] = mask
    for parameter in ("mask", f"{next(iter(names), '')}_mask"):
        if arguments[parameter] is not None:
            return arguments[parameter]
    return masks_of(arguments.first)


def with_masks(outputs: Any, masks: Any) -> Any:
    """Copies of `outputs` with these masks attached, in order. The original tensors are not changed."""
    remaining = iter(tree.flatten(masks))

    def attach(output: Any) -> Any:
        mask = next(remaining, None)
        if mask is None or not isinstance(output, Tensor) or output.mask is mask:
            return output
        fresh = identity(output)
        fresh.mask, fresh.logits = cast(mask, "bool"), output.logits
        return fresh

    return tree.map_structure(attach, outputs)


def aligned(mask: Tensor, x: Tensor) -> Tensor:
    """`mask` as booleans, with trailing axes of size 1 so that it broadcasts against `x`."""
    return reshape(cast(mask, "bool"), mask.shape + (1,) * (x.ndim - mask.ndim))
