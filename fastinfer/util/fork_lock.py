"""Keeps `os.fork` apart from work that a child could neither finish nor repeat.

A child has only the thread that forked. A lock that another thread held, in LLVM, Numba or NumPy's BLAS,
would stay held for good. So a fork waits until no other thread is in a `with unforked:` block, and none
enters one meanwhile.
"""

from __future__ import annotations

import logging  # noqa: F401  # for its fork hook: see `register_hooks`
import os
import sys
import threading
from collections import Counter
from contextlib import AbstractContextManager, ExitStack


class _Gate:
    """A readers-writer lock, whose writer is the fork. A thread may enter it more than once."""

    def __init__(self) -> None:
        self.other_locks: list[AbstractContextManager[object]] = []  # that destructors take, in any thread
        self._changed = threading.Condition()
        self._depths = Counter[int]()  # of the blocks that each thread is in
        self._forking: set[int] = set()  # threads. The hooks may be registered twice, even during a fork
        self._held = ExitStack()

    def __enter__(self) -> None:
        thread = threading.get_ident()
        with self._changed:
            self._changed.wait_for(lambda: thread in self._depths or not self._forking)
            self._depths[thread] += 1

    def __exit__(self, *exception: object) -> None:
        with self._changed:
            self._depths -= Counter([threading.get_ident()])
            self._changed.notify_all()

    def before_fork(self) -> None:
        if (thread := threading.get_ident()) not in self._forking:
            self._changed.acquire()
            self._forking.add(thread)
            self._changed.wait_for(lambda: self._depths.keys() <= {thread})
            for lock in self.other_locks:
                self._held.enter_context(lock)

    def after_fork_in_parent(self) -> None:
        if (thread := threading.get_ident()) in self._forking:
            self._held.close()
            self._forking.remove(thread)
            self._changed.notify_all()
            self._changed.release()

    def after_fork_in_child(self) -> None:
        self._held.close()
        self._changed, self._forking = threading.Condition(), set()


unforked = _Gate()


def register_hooks() -> None:
    """Has a fork wait for `unforked` before it takes the locks of the modules that are imported so far.

    Hooks run in the reverse order of their registration. Ours must run first, since the threads that it
    waits for may need those locks. So call this again after importing a module with a hook of its own.
    """
    if sys.platform != "win32":
        os.register_at_fork(
            before=unforked.before_fork,
            after_in_parent=unforked.after_fork_in_parent,
            after_in_child=unforked.after_fork_in_child,
        )


register_hooks()
