"""One thread at a time inside the fake driver, and no finalizer of the back end in the middle of a call.

The real driver runs no Python, so a collection comes only after a call has returned. Here one can come at any time.
A finalizer that then took the back end's lock, while holding this one, could deadlock with another thread's.
"""

import functools
import threading


class _Calls(threading.local):
    def __init__(self):
        self.depth, self.put_off = 0, []


_calls = _Calls()


class CallLock:
    def __init__(self):
        self._lock = threading.RLock()

    def __enter__(self):
        _calls.depth += 1
        self._lock.acquire()

    def __exit__(self, *exception):
        self._lock.release()
        _calls.depth -= 1
        while _calls.put_off and not _calls.depth:
            _calls.put_off.pop(0)()


def between_calls(finalizer):
    """The finalizer, put off until this thread's call to the driver has returned, if it is in one."""

    @functools.wraps(finalizer)
    def run(*arguments):
        if _calls.depth:
            _calls.put_off.append(functools.partial(finalizer, *arguments))
        else:
            finalizer(*arguments)

    return run
