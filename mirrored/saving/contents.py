"""What a model file holds, whatever its format."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from mirrored.graph.tensor import Array

FORMAT_VERSION = 1


class Stored(Protocol):
    """An array that is fetched only when asked for, so that files are handled one array at a time."""

    @property
    def path(self) -> str: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    def numpy(self) -> Array: ...


@dataclass
class Contents:
    model_config: dict[str, Any]
    compile_config: dict[str, Any]  # empty if the model is not compiled
    layers: dict[str, list[Stored]]  # by name, in order; each one's trainable weights come first
    own_weights: list[Stored]
    optimizer: list[Stored]
    # Keras knows nothing of the rest.
    loss_scale: list[Stored] = field(default_factory=list)
    seeds: list[Stored] = field(default_factory=list)
    structure: dict[str, Any] | None = None  # how each nested layer was built, and what is frozen
