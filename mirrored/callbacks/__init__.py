"""Callbacks: code that runs on the host between the steps and epochs of `fit`, `evaluate` and `predict`."""

from mirrored.callbacks.callback import Callback, History
from mirrored.callbacks.callback_list import CallbackList
from mirrored.callbacks.progress import ProgressBar

__all__ = ["Callback", "CallbackList", "History", "ProgressBar"]
