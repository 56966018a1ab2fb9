import pytest

from ttmodel.config import read_config
from ttmodel.errors import Error
from ttmodel.settings import Settings
from ttmodel.validation.diagnostics import DiagnosticsError

MIRROR = "mirror.test:5000/vllm/vllm-openai-cpu:v1"


@pytest.fixture
def read_images(tmp_path):
    def write_and_read(data):
        (tmp_path / "tt-model").mkdir()
        (tmp_path / "tt-model/config.yaml").write_bytes(data)
        return read_config(Settings({"XDG_CONFIG_HOME": str(tmp_path)})).images

    return write_and_read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_images_are_read(read_images, encoding):
    assert read_images(f"images:\r\n  vllm-cpu: {MIRROR}\r\n  llama-cpp:\r\n".encode(encoding)) == {"vllm-cpu": MIRROR}


@pytest.mark.parametrize("data", [b"", b"\n", b"# images:\n", b"---\n", b"images:\n", b"{}"])
def test_an_empty_file_sets_nothing(read_images, data):
    assert read_images(data) == {}


def test_file_is_in_the_home_directory_and_is_optional(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    assert read_config(Settings()).images == {}
    path = tmp_path / ".config/tt-model/config.yaml"
    path.mkdir(parents=True)
    with pytest.raises(Error, match=r"config\.yaml cannot be read"):
        read_config(Settings())
    path.rmdir()
    path.write_text(f"images: {{vllm-cuda: '{MIRROR}'}}")
    assert read_config(Settings()).images == {"vllm-cuda": MIRROR}


@pytest.mark.parametrize(
    ("data", "expected_message"),
    [
        (b"image: {}", r"config\.yaml:1:1: image: is not a known key\. Did you mean `images`"),
        (b"images:\n  vllm_cpu: a", r"config\.yaml:2:3: .*Did you mean `vllm-cpu`"),
        (b"images:\n  vllm-cpu: https://mirror.test/a", r":2:13: .*must be an image reference"),
        (b"images:\n  vllm-cpu: a\n  vllm-cpu: b", "appears twice"),
        (b"images: [a]", "must be a map"),
        (b"- a", "must be a map"),
        (b"images:\n\tvllm-cpu: a", "this is a tab"),
    ],
)
def test_error_is_reported_with_its_location(read_images, data, expected_message):
    with pytest.raises(DiagnosticsError, match=expected_message):
        read_images(data)
