"""Models: layers that can be trained and saved."""

from mirrored.models.model import Model
from mirrored.models.persistence import load_model, save_model
from mirrored.models.sequential import Sequential

__all__ = ["Model", "Sequential", "load_model", "save_model"]
