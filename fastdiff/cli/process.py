"""Settings of the whole process, which a command may make and the library may not."""

import atexit
import gc
import os

# By default an idle thread spins for milliseconds, on a core that another job, or a thread of its own job,
# is waiting for. These still bridge the gap between two ops, which is tens of microseconds.
_BRIEF_WAITS = {
    "GOMP_SPINCOUNT": "2000",  # libgomp: pauses
    "KMP_BLOCKTIME": "0",  # libomp, on macOS: milliseconds
}
_BRIEF_BLAS_WAIT = "16"  # NumPy's and SciPy's pools: log₂ of the cycles
_OBJECTS_PER_COLLECTION = 50_000


def set_up_process() -> None:
    _configure_thread_pools()
    # The imports make half a million objects that stay. Searching them for garbage, as they come and again
    # at exit, would take a second.
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    atexit.register(gc.freeze)


def _configure_thread_pools() -> None:
    """The runtimes read these variables once, as they load. What the user has set stands."""
    import loky

    if "OMP_WAIT_POLICY" not in os.environ:
        for name, value in _BRIEF_WAITS.items():
            os.environ.setdefault(name, value)
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", _BRIEF_BLAS_WAIT)
    # The runtimes count the cores that they may run on, but not a container's quota of time on them.
    if hasattr(os, "sched_getaffinity") and (quota := loky.cpu_count()) < len(os.sched_getaffinity(0)):
        os.environ.setdefault("OMP_NUM_THREADS", str(quota))
