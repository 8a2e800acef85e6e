"""Running Keras's callbacks from our training loop."""

from functools import partial
from typing import Any

from keras.src import callbacks as keras_callbacks
from keras.src.utils.python_utils import is_default

from mirrored import callbacks


class Relay(callbacks.Callback):
    """Forwards our loop's hooks to a `keras.callbacks.CallbackList`. `Trainer.fit` calls its `on_train_*` itself.

    As in Keras, callbacks see each group of `steps_per_execution` batches as one batch.
    """

    def __init__(self, given: Any, model: Any, add_history: bool = False, **params: Any) -> None:
        super().__init__()
        is_list = isinstance(given, keras_callbacks.CallbackList)
        self.hooks = given if is_list else keras_callbacks.CallbackList(given, add_history, model=model, **params)
        self.last_logs: dict[str, Any] = {}
        self._group, self._current_logs = model.steps_per_execution, model.get_metrics_result
        self._open: tuple[str, int] | None = None  # the mode and last batch index of an unfinished group
        for name in ("on_epoch_begin", "on_test_begin", "on_test_end", "on_predict_begin", "on_predict_end"):
            setattr(self, name, partial(self._between_batches, name))
        # Reading a batch's logs waits for the devices, so these hooks are relayed only if some callback has them.
        for mode in ("train", "test", "predict"):
            if self._is_wanted(f"on_{mode}_batch_begin"):
                setattr(self, f"on_{mode}_batch_begin", partial(self._before_batch, mode))
            if self._is_wanted(f"on_{mode}_batch_end"):
                setattr(self, f"on_{mode}_batch_end", partial(self._after_batch, mode))

    def options(self, verbose: int | str) -> dict[str, Any]:
        """The `callbacks` and `verbose` arguments for our loop, whose progress bar gives way to a `ProgbarLogger`."""
        lenient = [callbacks.TerminateOnNaN()] if self._has(keras_callbacks.TerminateOnNaN) else []
        return {"callbacks": [self, *lenient], "verbose": 0 if self._has(keras_callbacks.ProgbarLogger) else verbose}

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._between_batches("on_epoch_end", epoch, logs)
        self.last_logs = logs

    def _only_reports(self) -> bool:
        return all(type(callback) is keras_callbacks.History for callback in self.hooks.callbacks)

    def _has(self, cls: type) -> bool:
        return any(isinstance(callback, cls) for callback in self.hooks.callbacks)

    def _is_wanted(self, hook: str) -> bool:
        names = hook, hook.replace("_train", "")
        return not all(is_default(getattr(callback, name)) for callback in self.hooks.callbacks for name in names)

    def _before_batch(self, mode: str, batch: int, logs: Any) -> None:
        if batch % self._group == 0:
            getattr(self.hooks, f"on_{mode}_batch_begin")(batch)

    def _after_batch(self, mode: str, batch: int, logs: Any) -> None:
        last = batch + (-batch - 1) % self._group
        self._open = None if batch == last else (mode, last)
        if batch == last:
            getattr(self.hooks, f"on_{mode}_batch_end")(batch, dict(logs))

    def _between_batches(self, hook: str, *args: Any) -> None:
        """Forward a hook that is not a batch's, after ending any group of batches that the data cut short."""
        if self._open:
            (mode, last), self._open = self._open, None
            getattr(self.hooks, f"on_{mode}_batch_end")(last, {} if mode == "predict" else self._current_logs())
        getattr(self.hooks, hook)(*args)
