import errno
import fcntl
import os
import stat

import pytest

from ttmodel.utils.locking import is_locked, remove_unless_locked, try_acquire_lock


def try_flock(file):
    """Lock `file` as the releases before filelock did."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def test_lock_excludes_earlier_releases_in_both_directions(tmp_path):
    path = tmp_path / "locks" / "a.lock"
    lock = try_acquire_lock(path)
    with path.open("rb") as file:
        with lock:
            assert not try_flock(file)
        assert try_flock(file)
        assert try_acquire_lock(path) is None


def test_probe_sees_a_lock_and_creates_no_file(tmp_path):
    path = tmp_path / "a.lock"
    assert not is_locked(path)
    assert not path.exists()
    with try_acquire_lock(path):
        assert is_locked(path)
        assert not remove_unless_locked(path)
    assert not is_locked(path)
    assert remove_unless_locked(path)
    assert not path.exists()


def test_lock_file_is_writable_for_the_group_of_a_shared_directory(tmp_path):
    tmp_path.chmod(0o775)
    with try_acquire_lock(tmp_path / "a.lock"):
        assert stat.S_IMODE((tmp_path / "a.lock").stat().st_mode) == 0o664


def test_symlink_is_rejected(tmp_path):
    (tmp_path / "target").touch()
    (tmp_path / "a.lock").symlink_to("target")
    with pytest.raises(OSError, match=os.strerror(errno.ELOOP)):
        try_acquire_lock(tmp_path / "a.lock")


@pytest.mark.parametrize("error_number", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_filesystem_without_flock_still_excludes(tmp_path, monkeypatch, error_number):
    def reject_flock(descriptor, operation):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(fcntl, "flock", reject_flock)
    path = tmp_path / "a.lock"
    with try_acquire_lock(path):
        assert try_acquire_lock(path) is None
        assert is_locked(path)
    with try_acquire_lock(path):
        assert path.exists()
