"""Locking that is safe against `fork` and against Ctrl-C.

A forked child has only the thread that forked, so it must inherit neither a held lock nor half-changed state. And
Python runs signal handlers between any two bytecodes, which llvmlite, for one, does not survive.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` converts to enums, which is 50 times slower
import ctypes
import gc
import logging  # noqa: F401 (its fork hook takes a lock that imports need, so it must be registered before ours)
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from types import FrameType

Lock = AbstractContextManager[object]

_SIGNALS = sorted(_signal.valid_signals())
_POLL_SECONDS = 0.001
_sigaction = ctypes.PyDLL(None).sigaction
_Action = ctypes.c_int64 * 32  # room for any system's `struct sigaction`

_gate = threading.RLock()  # held by a thread that is forking, so that no critical section starts
_inside: set[int] = set()  # the threads that are in a critical section
_held_across_fork: list[Lock] = []
_pauses: list[None] = []  # not empty while the garbage collector is off because of us
_generation = 0  # the number of forks between the first process and this one


@contextmanager
def critical_section() -> Iterator[None]:
    """Delays signal handlers, and forks by other threads, until the section ends. It excludes no other thread.

    It goes round calls into LLVM, isl and NVRTC, and round lazy imports: half an import cannot be completed later.
    """
    thread = threading.get_ident()
    if thread in _inside:
        yield
        return
    handlers = {number: handler for number in _SIGNALS if callable(handler := _signal.getsignal(number))}
    actions = {number: _Action() for number in handlers}  # Python's record omits flags, and C libraries' handlers
    pending: set[int] = set()  # without their frames, which would keep objects alive past the section

    def defer(number: int, frame: FrameType | None) -> None:
        if thread in _inside:
            pending.add(number)
        else:
            handlers[number](number, frame)

    try:
        with suppress(ValueError):  # only the main thread sets handlers, and only it runs them
            for number in handlers:
                _sigaction(number, None, actions[number])
                _signal.signal(number, defer)
        with _gate:
            _inside.add(thread)
        yield
    finally:
        _inside.discard(thread)
        for number, handler in handlers.items():
            if _signal.getsignal(number) is defer:
                _signal.signal(number, handler)
                _sigaction(number, actions[number], None)
        if pending:
            with ExitStack() as stack:  # runs every handler, even if one raises
                for number in pending:
                    stack.callback(handlers[number], number, sys._getframe())


@contextmanager
def collector_paused() -> Iterator[None]:
    """Compiling makes many objects that stay alive, and collecting among them would take a fifth of its time."""
    is_ours = gc.isenabled()
    try:
        if is_ours:
            _pauses.append(None)
            gc.disable()
        yield
    finally:
        if is_ours:
            _resume_collector()


def _resume_collector() -> None:
    if _pauses:
        gc.enable()
        _pauses.clear()


def hold_across_fork(lock: Lock) -> None:
    """Makes `fork` wait for a re-entrant lock. Its holder must not start a critical section, or the two deadlock."""
    with critical_section():
        _held_across_fork.append(lock)


class PerProcessLock:
    """`lock()` is a re-entrant lock that is free in a forked child. What it guards must be valid at every moment."""

    def __init__(self) -> None:
        self._locks: dict[int, Lock] = {}

    def __call__(self) -> Lock:
        return self._locks.setdefault(_generation, threading.RLock())


def _before_fork() -> None:
    _gate.acquire()
    while _inside - {threading.get_ident()}:
        time.sleep(_POLL_SECONDS)
    for lock in _held_across_fork:
        lock.__enter__()


def _after_fork() -> None:
    for lock in [*_held_across_fork, _gate]:
        with suppress(RuntimeError):  # Ctrl-C ended `_before_fork` early, and Python forked all the same
            lock.__exit__(None, None, None)


def _in_child() -> None:
    global _generation
    _generation += 1
    _inside.intersection_update([threading.get_ident()])
    _resume_collector()
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
