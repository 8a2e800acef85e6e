"""Capturing graphs, on fake cards."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import mirrored


def test_a_capture_that_waited_for_another_leaves_the_collector_on(machine, monkeypatch):
    machine(2)
    from mirrored.backends.cuda import driver

    first, second = (driver.Stream(driver.context_of(device)) for device in mirrored.list_devices("gpu"))
    lock, asked = driver.exclusive, threading.Semaphore(0)

    class Watched:
        def __enter__(self):
            if threading.current_thread() is not threading.main_thread():
                asked.release()
            lock.acquire()

        def __exit__(self, *exception):
            lock.release()

    def start_the_second():
        pool.submit(second.capture, list)
        assert asked.acquire(timeout=10)

    monkeypatch.setattr(driver, "exclusive", Watched())
    try:
        with ThreadPoolExecutor(1) as pool:
            first.capture(start_the_second)
        assert gc.isenabled()
    finally:
        gc.enable()
