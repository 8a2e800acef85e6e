import io
import os
import sys
from collections import UserDict
from types import SimpleNamespace

import pytest

from mirrored.callbacks import Callback, CallbackList, History, ProgressBar, progress


class CountedLogs(UserDict):
    reads = 0

    def __getitem__(self, name):
        self.reads += 1
        return super().__getitem__(name)


@pytest.fixture
def fit(monkeypatch):
    """Drives callbacks as `fit` does, on a make-believe clock. Returns how often batch logs were read."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(progress, "monotonic", lambda: clock.now)

    def fit(callbacks, seconds_a_step=0.01, **params):
        params = {"epochs": 2, "steps": 100, "samples": 795, "batch_size": 8} | params
        hooks, logs = CallbackList(callbacks, SimpleNamespace(), **params), CountedLogs(loss=0.5)
        hooks.on_train_begin()
        for epoch in range(2):
            hooks.on_epoch_begin(epoch)
            for batch in range(100):
                clock.now += seconds_a_step
                hooks.on_train_batch_end(batch, logs)
            hooks.on_test_begin()
            hooks.on_test_batch_end(0, logs)
            hooks.on_test_end(logs)
            hooks.on_epoch_end(epoch, {"loss": 0.5, "val_loss": 2e-5})
        hooks.on_train_end()
        return logs.reads

    return fit


def screen(text):
    """The lines that are left once carriage returns have done their work."""
    lines = []
    for line in text.split("\n")[:-1]:
        shown = ""
        for part in line.split("\r"):
            shown = part + shown[len(part) :]
        lines.append(shown.rstrip())
    return lines


LAST_LINES = [f"Epoch {n}/2 - 795 samples in 2.0s (399/s) - loss: 0.5000 - val_loss: 2.0000e-05" for n in (1, 2)]


def test_only_overridden_batch_hooks_are_listed():
    class Older(Callback):
        def on_batch_end(self, batch, logs=None):
            self.seen = batch

    older, patched = Older(), Callback()
    patched.on_test_batch_begin = print
    hooks = CallbackList([History(), older, patched])
    begin, (end,) = hooks.batch_hooks("train")
    end(3, {})
    assert (begin, older.seen) == ([], 3)
    assert hooks.batch_hooks("test") == ([print], [])
    assert hooks.batch_hooks("predict") == ([], [])


def test_a_class_is_not_a_callback():
    with pytest.raises(TypeError, match="instances"):
        CallbackList([History])


def test_history(fit):
    history = History()
    fit([history])
    assert (history.epoch, history.history) == ([0, 1], {"loss": [0.5] * 2, "val_loss": [2e-5] * 2})
    assert history.model.history is history


@pytest.mark.parametrize(("verbose", "lines"), [(0, []), (1, LAST_LINES), (2, LAST_LINES), ("auto", LAST_LINES)])
def test_a_log_file_gets_one_plain_line_an_epoch(fit, capsys, verbose, lines):
    assert fit([ProgressBar(verbose)], seconds_a_step=0.0199) == 0
    assert capsys.readouterr().out == "".join(line + "\n" for line in lines)


def test_a_long_epoch_reports_now_and_then(fit, capsys):
    assert fit([ProgressBar()], seconds_a_step=1) == 6
    assert capsys.readouterr().out.startswith("Epoch 1/2  30% 240/795 samples [00:30<01:09] - loss: 0.5000\n")


def test_an_unknown_length_counts_steps(fit, capsys):
    fit([ProgressBar()], seconds_a_step=1, steps=None, samples=None, batch_size=None)
    assert capsys.readouterr().out.startswith("Epoch 1/2 - 30 steps [00:30] - loss: 0.5000\n")


def test_a_notebook_gets_a_bar_that_others_can_print_beside(fit, monkeypatch):
    class Talker(Callback):
        def on_epoch_end(self, epoch, logs=None):
            print("saved")

    cell = type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})()
    monkeypatch.setattr(sys, "stdout", cell)
    assert 12 <= fit([Talker(), ProgressBar()], seconds_a_step=0.0199) <= 16
    assert "|###" in cell.getvalue()
    assert screen(cell.getvalue()) == ["saved", LAST_LINES[0], "saved", LAST_LINES[1]]


def test_a_narrow_terminal_never_wraps_the_bar(monkeypatch):
    termios = pytest.importorskip("termios")
    master, slave = os.openpty()
    termios.tcsetwinsize(slave, (24, 40))
    with open(master, "rb", buffering=0) as display, open(slave, "w", encoding="utf-8") as terminal:
        monkeypatch.setattr(sys, "stdout", terminal)
        bar = ProgressBar()
        CallbackList([bar], samples=100, batch_size=10).on_test_begin()
        bar.close()
        line = display.readline().decode()
    assert line.startswith("\rEvaluate   0%|")
    assert len(line.strip("\r\n")) == 39


def test_predict_ignores_its_logs(capsys):
    hooks = CallbackList([ProgressBar()], samples=5, batch_size=4, steps=2)
    hooks.on_predict_begin()
    hooks.on_predict_batch_end(1, {"outputs": object()})
    hooks.on_predict_end()
    output = capsys.readouterr().out
    assert output.startswith("Predict - 5 samples in ")
    assert output.endswith("/s)\n")
