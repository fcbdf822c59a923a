"""A lock per object, for objects that cannot store a lock because they are copied and pickled."""

import functools
import os
import threading
import weakref

# No mutex protects this dictionary, because KeyboardInterrupt could leave a mutex locked.
_locks: dict[int, weakref.ref[threading.RLock]] = {}
if hasattr(os, "register_at_fork"):  # the threads that hold the locks do not exist in a child
    os.register_at_fork(after_in_child=_locks.clear)


def get_lock(owner: object) -> threading.RLock:
    """Return the reentrant lock of `owner`. It exists for as long as any caller refers to it."""
    remove_key, new_lock = functools.partial(_locks.pop, id(owner)), threading.RLock()
    while True:  # repeats only if the registered lock is being deallocated
        # If another lock is registered, the new reference is discarded, and so is its callback.
        if lock := _locks.setdefault(id(owner), weakref.ref(new_lock, remove_key))():
            return lock
