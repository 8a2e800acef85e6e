"""Many callbacks as one."""

from collections.abc import Callable
from typing import Any

from mirrored import tree
from mirrored.callbacks.callback import Callback, History
from mirrored.callbacks.foreign import adapted
from mirrored.callbacks.progress import ProgressBar

Hook = Callable[..., None]


def _relay(hook: str) -> Hook:
    """Make a method that calls `hook(logs)` on every callback."""

    def method(self: "CallbackList", logs: Any = None) -> None:
        self._call(hook, logs=logs)

    return method


def _relay_numbered(hook: str) -> Hook:
    """Make a method that calls `hook(batch, logs)` on every callback."""

    def method(self: "CallbackList", batch: int, logs: Any = None) -> None:
        self._call(hook, batch, logs=logs)

    return method


class CallbackList(Callback):
    """A list of callbacks that acts as one: each hook is called on all of them in turn. Use it in your own loops.

    - `callbacks`: a list of callbacks, which may be nested.
    - `model`, `params`: passed to each callback's `set_model` and `set_params`.
    - `add_history`, `add_progbar`: whether to append a `History` or a `ProgressBar`, if the list has none.
    """

    def __init__(
        self,
        callbacks: Any = None,
        model: Any = None,
        *,
        add_history: bool = False,
        add_progbar: bool = False,
        **params: Any,
    ) -> None:
        self.callbacks: list[Callback] = [] if callbacks is None else list(map(adapted, tree.flatten(callbacks)))
        for callback in self.callbacks:
            if not isinstance(callback, Callback):
                raise TypeError(f"`callbacks` must hold instances of `mirrored`'s Callback, but got {callback!r}.")
        if add_history and not any(isinstance(callback, History) for callback in self.callbacks):
            self.callbacks.append(History())
        if add_progbar and not any(isinstance(callback, ProgressBar) for callback in self.callbacks):
            self.callbacks.append(ProgressBar(params.get("verbose", "auto")))
        if model is not None:
            self.set_model(model)
        if params:
            self.set_params(params)

    def append(self, callback: Callback) -> None:
        """Add a callback at the end. It is not given the model or the params."""
        self.callbacks.append(callback)

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        for callback in self.callbacks:
            callback.set_model(model)

    def set_params(self, params: dict[str, Any]) -> None:
        super().set_params(params)
        for callback in self.callbacks:
            callback.set_params(params)

    def _members(self) -> list[Callback]:
        """All the callbacks, with nested lists flattened."""
        return [each for c in self.callbacks for each in (c._members() if isinstance(c, CallbackList) else [c])]

    def _only_reports(self) -> bool:
        return all(callback._only_reports() for callback in self.callbacks)

    def _release(self, model: Any) -> None:
        super()._release(model)
        for callback in self.callbacks:
            callback._release(model)

    def batch_hooks(self, mode: str) -> tuple[list[Hook], list[Hook]]:
        """Return the hooks to call before a batch and those to call after it. `mode` is "train", "test" or "predict".

        Hooks that no callback overrides are left out, since steps can be so short that empty calls would slow them.
        """

        def hooks(moment: str) -> list[Hook]:
            name = f"on_{mode}_batch_{moment}"
            names = [name, f"on_batch_{moment}"] if mode == "train" else [name]
            return [getattr(c, name) for c in self.callbacks if any(_overrides(c, each) for each in names)]

        return hooks("begin"), hooks("end")

    def _call(self, hook: str, *number: int, logs: Any) -> None:
        logs = {} if logs is None else logs
        for callback in self.callbacks:
            getattr(callback, hook)(*number, logs)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._call("on_epoch_begin", epoch, logs=logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        for callback in self.callbacks:
            if isinstance(callback, ProgressBar):
                callback.erase()  # so that what the others print starts on a clean line
        self._call("on_epoch_end", epoch, logs=logs)

    on_train_begin = _relay("on_train_begin")
    on_train_end = _relay("on_train_end")
    on_test_begin = _relay("on_test_begin")
    on_test_end = _relay("on_test_end")
    on_predict_begin = _relay("on_predict_begin")
    on_predict_end = _relay("on_predict_end")
    on_train_batch_begin = on_batch_begin = _relay_numbered("on_train_batch_begin")
    on_train_batch_end = on_batch_end = _relay_numbered("on_train_batch_end")
    on_test_batch_begin = _relay_numbered("on_test_batch_begin")
    on_test_batch_end = _relay_numbered("on_test_batch_end")
    on_predict_batch_begin = _relay_numbered("on_predict_batch_begin")
    on_predict_batch_end = _relay_numbered("on_predict_batch_end")


def _overrides(callback: Callback, hook: str) -> bool:
    """Whether the callback has its own version of a hook, as a method or as an instance attribute."""
    return getattr(getattr(callback, hook), "__func__", None) is not getattr(Callback, hook)
