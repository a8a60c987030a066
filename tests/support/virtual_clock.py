"""A `time.perf_counter` for cmcformula that counts calls, so no test depends on machine speed.

A search reads the clock once per quantum of work, so a `time_limit` becomes a limit on work.
"""

import sys
import threading
import time

# Roughly the real time between calls. Powers of two keep elapsed times exact, and so independent
# of earlier readings.
TICK_SECONDS, TREE_TICK_SECONDS = 2.0**-10, 2.0**-8
_read_real_clock, _lock = time.perf_counter, threading.RLock()
_thread_state, _total_seconds = threading.local(), 0.0


def read_clock():
    """Return the ticks of all threads on the main thread, else the calling thread's ticks."""
    global _total_seconds
    module_name = sys._getframe(1).f_globals.get("__name__", "")
    if not module_name.startswith("cmcformula."):
        return _read_real_clock()
    tick = TREE_TICK_SECONDS if module_name == "cmcformula.search.solver.worker" else TICK_SECONDS
    _thread_state.seconds = getattr(_thread_state, "seconds", 0.0) + tick
    with _lock:
        _total_seconds += tick
    is_main_thread = threading.current_thread() is threading.main_thread()
    return _total_seconds if is_main_thread else _thread_state.seconds


def install_virtual_clock():
    time.perf_counter = read_clock
