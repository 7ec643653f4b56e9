import errno
import fcntl
import os

from lmkiln.store.leases import LOCKS, brief_lease, in_use_since


def test_living_and_dead_leases_are_told_apart_under_the_rules_of_nfs(tmp_path, monkeypatch):
    flock = fcntl.flock

    def as_on_nfs(file, operation):
        """See "NFS details" in flock(2)."""
        mode = fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE
        if (operation & fcntl.LOCK_EX and mode == os.O_RDONLY) or (operation & fcntl.LOCK_SH and mode == os.O_WRONLY):
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        flock(file, operation)

    monkeypatch.setattr(fcntl, "flock", as_on_nfs)
    with brief_lease(tmp_path):
        (living,) = (tmp_path / LOCKS / "leases").iterdir()
        (dead := living.with_name("dead")).touch()
        assert in_use_since(tmp_path) == living.stat().st_mtime
        assert not dead.exists()
    assert in_use_since(tmp_path) == float("inf")
