"""Scripts in which something befalls one worker."""

import atexit
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import mirrored
from mirrored import callbacks
from mirrored.cluster import joining
from tests.cluster.jobs import rank
from tests.cluster.scripts import classifier, data


def befall(fault):
    if fault == "raise":
        raise KeyError("a mistake")
    if fault == "exit":
        sys.exit()
    if fault == "fail":
        exit(3)
    if fault == "stall":
        time.sleep(1000)
    os.kill(os.getpid(), getattr(signal, fault))


def train(fault, moment):
    strategy = mirrored.MultiWorkerMirroredStrategy(timeout=100)
    with strategy:
        model = classifier()

    def strike(now):
        if now == moment and rank() == 1:
            befall(fault)

    model.fit(*data(), 8, verbose=0)
    mirrored.MultiWorkerMirroredStrategy(timeout=2 if fault == "stall" else 100)
    strike("between")
    model.fit(*data(), 8, verbose=0, callbacks=[callbacks.LambdaCallback(on_batch_end=lambda n, _: strike(str(n)))])


def start_late():
    if rank() == 1:
        befall("stall")
    mirrored.MultiWorkerMirroredStrategy(timeout=1)


def resume(fault=None, step=0):
    """Each worker has a disk of its own."""
    Path(f"disk-{rank()}").mkdir(exist_ok=True)
    os.chdir(f"disk-{rank()}")
    mirrored.utils.set_random_seed(rank())
    strategy, steps = mirrored.MultiWorkerMirroredStrategy(), []

    def strike(batch, logs):
        steps.append(int(model.optimizer.iterations))
        if steps[-1] == int(step) and strategy.rank == strategy.num_workers - 1:
            befall(fault)

    with strategy:
        model = classifier()
    hooks = [callbacks.LambdaCallback(on_batch_end=strike), callbacks.CSVLogger("log.csv", append=True)]
    hooks += [callbacks.LearningRateScheduler(lambda epoch, rate: 0.8 * rate)]
    hooks += [callbacks.BackupAndRestore("backup", timedelta(hours=1) if fault == "SIGTERM" else 4)] * strategy.is_chief
    history = model.fit(*data(), 8, 4, verbose=0, callbacks=hooks, validation_split=0.2)
    return model.get_weights(), history.history, steps


def finish_alone(status):
    strategy = mirrored.MultiWorkerMirroredStrategy(timeout=100)
    strategy.broadcast(0)
    mirrored.MultiWorkerMirroredStrategy(timeout=2)
    if not strategy.is_chief:
        sys.exit(int(status))
    time.sleep(1000 if int(status) else 3)


def stall_at_the_end(worker, moment):
    stalls = rank() == int(worker)
    if stalls and moment == "atexit":
        atexit.register(befall, "stall")  # before the strategy's own handler, so it runs after that
    mirrored.MultiWorkerMirroredStrategy(timeout=100).broadcast(0)
    if stalls == (moment == "atexit"):  # only the worker that is to notice is impatient, so a slow machine does no harm
        joining.join(timeout=0.2)
    if stalls and moment == "script":
        befall("stall")


def work_on_at_the_end():
    if rank() == 0:
        atexit.register(time.sleep, 1)
    mirrored.MultiWorkerMirroredStrategy(timeout=100).broadcast(0)
    if rank() == 0:
        time.sleep(2)
    else:
        joining.join(timeout=0.05)
