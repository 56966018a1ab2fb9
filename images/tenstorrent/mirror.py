"""mirror.py SOURCE TARGET: makes TARGET equal to SOURCE, and modifies only the entries that differ."""

import shutil
import stat
import sys
from pathlib import Path

DIRECTORY_KEY = "directory"


def get_comparison_key(path):
    """Return a value that is equal for equal entries. Directories share one key, and are compared recursively."""
    status = path.lstat()
    if stat.S_ISLNK(status.st_mode):
        return "link", str(path.readlink())
    if stat.S_ISDIR(status.st_mode):
        return DIRECTORY_KEY
    return status.st_mode, status.st_size, int(status.st_mtime)


def sync_directory(source, target):
    source_keys = {path.name: get_comparison_key(path) for path in source.iterdir()}
    target_keys = {path.name: get_comparison_key(path) for path in target.iterdir()}
    for name, key in target_keys.items():
        if key == source_keys.get(name):
            continue
        if key == DIRECTORY_KEY:
            shutil.rmtree(target / name)
        else:
            (target / name).unlink()
    for name, key in source_keys.items():
        if key == DIRECTORY_KEY:
            (target / name).mkdir(exist_ok=True)
            sync_directory(source / name, target / name)
        elif key != target_keys.get(name):
            shutil.copy2(source / name, target / name, follow_symlinks=False)


sync_directory(Path(sys.argv[1]), Path(sys.argv[2]))
