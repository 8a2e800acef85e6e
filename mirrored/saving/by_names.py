"""What the names in a file say about which array belongs to which weight.

Keras lists the frozen weights of a nested model last, so their order depends on what was frozen when it was saved.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from mirrored.layers.inputs import InputLayer
from mirrored.layers.layer import Layer
from mirrored.naming import snake_case
from mirrored.saving.contents import Arrays, Config
from mirrored.saving.conversions import stored_shapes
from mirrored.variables import Variable

Aliases = Mapping[Layer, str]  # what a file calls each layer, where that is not its name
_LONGEST_NAME = 8  # in parts between slashes


def is_automatic(layer: Layer) -> bool:
    """Whether the layer has a generated name such as `dense_3`, which can change from run to run."""
    return _numbered(layer.name)[0] == snake_case(type(layer).__name__)


def _numbered(name: str) -> tuple[str, int]:
    match = re.fullmatch(r"(.+)_(\d{1,9})", name)
    return (match[1], int(match[2])) if match else (name, 0)


def reordered(layers: Sequence[Layer], names: Sequence[str | None]) -> list[int]:
    """For each layer, the position of its counterpart in `names`.

    That is its own position, unless layers that a user has named have only changed places with each other.
    """
    theirs = {name: position for position, name in enumerate(names)}
    named = {
        i: theirs[layer.name] for i, layer in enumerate(layers) if layer.name in theirs and not is_automatic(layer)
    }
    is_permutation = sorted(named.values()) == list(named)
    return [named.get(i, i) if is_permutation else i for i in range(len(layers))]


def owners(layer: Layer) -> dict[Variable, list[Layer]]:
    """For each weight, the layers inside `layer` that lead to it, outermost first."""
    found: dict[Variable, list[Layer]] = {}
    pending: list[tuple[Layer, list[Layer]]] = [(layer, [])]
    seen = set()
    while pending:
        part, chain = pending.pop()
        if part not in seen:
            seen.add(part)
            found |= {weight: chain for weight in part._own_weights() if weight not in found}
            pending += [(child, [*chain, child]) for child in reversed(part._sublayers())]
    return found


def weights_for(layer: Layer, arrays: Arrays, aliases: Aliases) -> list[Variable]:
    """The weight that each array's name points to, or nothing unless all of them point to one each."""
    shapes, inside = stored_shapes(layer), defaultdict(list)
    for weight, chain in owners(layer).items():
        for name in {aliases.get(owner, owner.name) for owner in chain} or {f"{weight.name}:own"}:
            for shape in shapes[weight]:
                inside[name, shape].append(weight)
    found = [_weight_for(array, inside) for array in arrays]
    weights = [weight for weight in found if weight is not None]
    return weights if len(set(weights)) == len(arrays) == len(shapes) else []


def _weight_for(array: Any, inside: Mapping[Any, list[Variable]]) -> Variable | None:
    """The weight of that shape with most of its layers in the array's name. Its own name breaks a tie."""
    *parts, own = array.name.removesuffix(":0").split("/")
    own_names = own, _numbered(own)[0]  # TensorFlow numbers a name that its graph has already
    scores: Counter[Variable] = Counter()
    for start in range(len(parts)):
        for end in range(start + 1, min(start + _LONGEST_NAME, len(parts)) + 1):
            scores.update(dict.fromkeys(inside.get(("/".join(parts[start:end]), array.shape), ()), 2 * (end - start)))
    scores.update(weight for weight in list(scores) if weight.name in own_names)
    scores.update(inside.get((f"{own}:own", array.shape), ()))
    best = scores.most_common(2)
    return best[0][0] if best and (len(best) == 1 or best[0][1] > best[1][1]) else None


def aliases_from_config(layer: Layer, entry: Config) -> dict[Layer, str]:
    """The names that the file's config gives to the layers in the same places."""
    config = entry.get("config")
    entries = config if isinstance(config, list) else (config or {}).get("layers") or []
    entries = [each for each in entries if isinstance(each, dict) and each.get("class_name") != "InputLayer"]
    children = [child for child in layer._sublayers() if not isinstance(child, InputLayer)]
    if len(entries) != len(children):
        return {}
    names = [each.get("name") or each["config"].get("name") for each in entries]
    is_the_same = {child.name for child in children} == set(names)
    named = dict(zip(names, entries, strict=True))
    found: dict[Layer, str] = {}
    for child, name in zip(children, [child.name for child in children] if is_the_same else names, strict=True):
        found |= {child: name} | aliases_from_config(child, named[name])
    return found


def aliases_from_numbers(layer: Layer, arrays: Arrays) -> dict[Layer, str]:
    """Match generated names by their order: `dense_7` and `dense_8` may be the file's `dense` and `dense_1`."""
    ours, theirs = defaultdict(list), defaultdict(list)
    for owner in dict.fromkeys(owner for chain in owners(layer).values() for owner in chain):
        ours[_numbered(owner.name)[0]].append(owner)
    for name in {part for array in arrays for part in array.name.split("/")[:-1]}:
        theirs[_numbered(name)[0]].append(name)
    found: dict[Layer, str] = {}
    for stem, layers in ours.items():
        if len({each.name for each in layers}) == len(layers) == len(theirs[stem]):
            in_order = sorted(layers, key=lambda each: _numbered(each.name))
            found |= zip(in_order, sorted(theirs[stem], key=_numbered), strict=True)
    return found
