from bprop._common import locks


def test_each_owner_has_one_lock_until_it_is_unreferenced():
    owner = object()
    lock = locks.get_lock(owner)
    assert locks.get_lock(owner) is lock
    assert locks.get_lock(owner) is lock
    assert locks.get_lock(object()) is not lock
    del lock
    assert id(owner) not in locks._locks
