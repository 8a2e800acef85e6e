"""Callbacks that were written for Keras, such as those of experiment trackers. Keras itself is not imported."""

from functools import partial
from typing import Any

from mirrored.callbacks.callback import HOOKS, Callback
from mirrored.callbacks.stopping import TerminateOnNaN

# These depend on the internals of Keras's training loop, so they cannot be wrapped.
_NEED_OURS = ("BackupAndRestore", "ProgbarLogger", "TensorBoard")


def _keras_bases(callback: Any) -> dict[str, type]:
    return {cls.__name__: cls for cls in type(callback).__mro__ if cls.__module__.startswith(("keras.", "tf_keras."))}


def adapted(callback: Any) -> Any:
    """Wrap a Keras callback as one of ours. Anything else is returned as it is."""
    bases = _keras_bases(callback)
    if name := next((name for name in _NEED_OURS if name in bases), None):
        instead = "`verbose`" if name == "ProgbarLogger" else f"`mirrored.callbacks.{name}`"
        raise TypeError(f"Keras's {name} works only in Keras's own `fit`. Use {instead}.")
    if "TerminateOnNaN" in bases:  # Keras's would never see the NaN, because the step raises first
        return TerminateOnNaN()
    return KerasCallback(callback, bases["Callback"]) if "Callback" in bases else callback


class KerasCallback(Callback):
    """Forwards only the hooks that `inner` overrides, since each forwarded batch hook makes the host wait for logs."""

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
