"""Models: layers that can be trained and saved."""

from mirrored.models.cloning import clone_model
from mirrored.models.model import Model
from mirrored.models.multi_gpu import multi_gpu_model
from mirrored.models.sequential import Sequential
from mirrored.saving.persistence import load_model, model_from_json, save_model

__all__ = ["Model", "Sequential", "clone_model", "load_model", "model_from_json", "multi_gpu_model", "save_model"]
