import pytest

from ttmodel.builder.context import read_text, select_cpu_requirements
from ttmodel.errors import InvalidFileError


def test_cpu_requirements_keep_their_hashes_and_lock_options():
    lock = "--no-index\n# torch==1+cpu\nnumpy==2.0\ntorch==2.1.0+cpu \\\n    --hash=sha256:00\n"
    assert select_cpu_requirements(lock).split() == ["--no-index", "torch==2.1.0+cpu", "--hash=sha256:00"]
    assert select_cpu_requirements("--no-index\ntorch==2.1.0\n") == ""


def test_a_lock_accepts_windows_encodings_and_rejects_latin_1(tmp_path):
    lock = tmp_path / "requirements.lock"
    text = "a==1\n# grüß\n"
    for encoding in ("utf-8-sig", "utf-16"):
        lock.write_bytes(text.replace("\n", "\r\n").encode(encoding))
        assert read_text(lock) == text
    lock.write_bytes(text.encode("latin-1"))
    with pytest.raises(InvalidFileError, match="not valid UTF-8 at line 2"):
        read_text(lock)
