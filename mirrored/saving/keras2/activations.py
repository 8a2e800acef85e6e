"""Warning when Keras 2 weights are loaded into a model built in code, whose `hard_sigmoid` is Keras 3's."""

import warnings
from typing import Any

from mirrored import activations
from mirrored.layers import GRUCell, LSTMCell
from mirrored.saving.contents import Contents
from mirrored.saving.conversions import Converted
from mirrored.saving.keras2.origin import Origin
from mirrored.serialization import objects_in
from mirrored.variables import Variable


def warn_of_changed_activations(model: Any, contents: Contents, origin: Origin, sources: dict[Variable, Any]) -> None:
    """For weights from Keras 2. `sources` has the array that each weight is to get."""
    layers = model._flatten_layers()
    names = [layer.name for layer in layers if _uses(layer, activations.hard_sigmoid)]
    if not names and _had_hard_gates(contents, origin):
        cells = [layer for layer in layers if isinstance(layer, LSTMCell | GRUCell) and layer.built]
        if not any(cell.recurrent_activation is activations.keras2_hard_sigmoid for cell in cells):
            loaded = [cell for cell in cells if cell.kernel in sources]
            names = [cell.name for cell in loaded if not isinstance(sources[cell.kernel], Converted)]
    if names:
        warnings.warn(
            f"These weights are from Keras 2, whose 'hard_sigmoid' is not Keras 3's, and was the default gate of LSTM "
            f"and GRU before 2.3. If they were trained with it, give {names[:5]} 'keras2_hard_sigmoid' in its place.",
            stacklevel=4,
        )


def _uses(layer: Any, activation: Any) -> bool:
    return any(vars(layer).get(role) is activation for role in ("activation", "recurrent_activation"))


def _had_hard_gates(contents: Contents, origin: Origin) -> bool:
    """Whether the saved RNNs used `hard_sigmoid` gates. With no config, assume that version's default."""
    if contents.model_config is None:
        return origin.standalone_before(2, 3)
    configs = [entry.get("config") for entry in objects_in(contents.model_config)]
    return any(isinstance(c, dict) and c.get("recurrent_activation") == "hard_sigmoid" for c in configs)
