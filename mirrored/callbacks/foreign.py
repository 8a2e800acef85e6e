"""Callbacks that were written for Keras, such as those of experiment trackers. Keras itself is not imported."""

from functools import partial
from typing import Any

from mirrored.callbacks.callback import HOOKS, Callback
from mirrored.callbacks.stopping import TerminateOnNaN

# These reach into Keras's own training loop.
_NEED_OURS = ("BackupAndRestore", "ProgbarLogger", "TensorBoard")


def _keras_bases(callback: Any) -> dict[str, type]:
    return {cls.__name__: cls for cls in type(callback).__mro__ if cls.__module__.startswith(("keras.", "tf_keras."))}


def adapted(callback: Any) -> Any:
    """One of ours for one of Keras's. Anything else is returned as it is."""
    bases = _keras_bases(callback)
    if name := next((name for name in _NEED_OURS if name in bases), None):
        instead = "`verbose`" if name == "ProgbarLogger" else f"`mirrored.callbacks.{name}`"
        raise TypeError(f"Keras's {name} works only in Keras's own `fit`. Use {instead}.")
    if "TerminateOnNaN" in bases:  # it would see no NaN, as that step raises
        return TerminateOnNaN()
    return KerasCallback(callback, bases["Callback"]) if "Callback" in bases else callback


class KerasCallback(Callback):
    """Passes on the hooks that `inner` overrides. The others would make the host wait for each batch's logs."""

    def __init__(self, inner: Any, base: type) -> None:
        self._inner = inner
        for name in HOOKS:
            hook = getattr(inner, name)
            if getattr(hook, "__func__", None) is not getattr(base, name):
                setattr(self, name, partial(_with_plain_logs, hook))

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        self._inner.set_model(model)

    def set_params(self, params: dict[str, Any]) -> None:
        super().set_params(params)
        self._inner.set_params(params)


def _with_plain_logs(hook: Any, *arguments: Any) -> None:
    *number, logs = arguments
    hook(*number, logs if isinstance(logs, dict) else dict(logs))
