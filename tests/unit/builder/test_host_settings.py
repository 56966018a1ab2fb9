import subprocess

import httpx2
import pytest
from support.hub import create_certificate

from ttmodel.builder.host_settings import open_host_secrets, read_pip_settings
from ttmodel.errors import InvalidFileError

NO_PIP_CONFIG = {"PIP_CONFIG_FILE": "/dev/null"}


def get_step_environment(secrets):
    script = secrets["host-env"] + b"/usr/bin/env -0"
    output = subprocess.run(["/bin/sh"], input=script, env={}, capture_output=True, check=True).stdout
    return dict(entry.split("=", 1) for entry in output.decode().split("\0") if entry)


def fetch_url(url):
    return httpx2.get(url, trust_env=False)


def test_pip_precedence_is_variables_then_install_section_then_global(tmp_path):
    (tmp_path / ".config/pip").mkdir(parents=True)
    text = "[install]\ntimeout = 2\nretries = 2\n[global]\nindex_url = https://a.test/%41\ntimeout = 1\n"
    (tmp_path / ".config/pip/pip.conf").write_text(text)
    settings = read_pip_settings({"HOME": str(tmp_path), "PIP_RETRIES": "3"})
    assert (settings["index-url"], settings["timeout"], settings["retries"]) == ("https://a.test/%41", "2", "3")


def test_an_invalid_pip_config_is_reported_without_its_content(tmp_path):
    (tmp_path / "pip.conf").write_text("index-url = https://me:hunter2@a.test\n")
    with pytest.raises(InvalidFileError, match=r"pip\.conf") as exc_info:
        read_pip_settings({"PIP_CONFIG_FILE": str(tmp_path / "pip.conf")})
    assert "hunter2" not in str(exc_info.value)


def test_a_build_step_gets_only_the_proxy_index_and_ca_certificate(tmp_path):
    certificate, key = create_certificate(tmp_path)
    bundle_path = tmp_path / "both.pem"
    bundle_path.write_bytes(key.read_bytes() + certificate.read_bytes())
    proxy = "http://me:it's $HOME@proxy.test:3128"
    host_env = {"HTTPS_PROXY": proxy, "PIP_INDEX_URL": "https://a.test/simple", "SSL_CERT_FILE": str(bundle_path)}
    with open_host_secrets(NO_PIP_CONFIG | host_env | {"HF_TOKEN": "hf_x", "PIP_USER": "1"}) as secrets:
        step_env = get_step_environment(secrets)
    assert step_env["https_proxy"] == step_env["HTTPS_PROXY"] == proxy
    assert step_env["PIP_INDEX_URL"] == "https://a.test/simple"
    assert "HF_TOKEN" not in step_env
    assert "PIP_USER" not in step_env
    assert secrets["host-ca"].startswith(certificate.read_bytes())
    assert b"PRIVATE" not in secrets["host-ca"]


def test_only_the_files_of_local_indexes_are_served(tmp_path):
    for name, text in {
        "wheels/a-1+cpu.whl": "A",
        "index/simple/b/index.html": '<a href="../../files/b-1.whl#sha256=00">b</a>',
        "index/files/b-1.whl": "B",
        "index/files/notes.txt": "private",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    host_env = {
        "PIP_FIND_LINKS": f"{tmp_path}/wheels",
        "PIP_EXTRA_INDEX_URL": f"{tmp_path.as_uri()}/index/simple\nhttps://a.test/simple",
        "PIP_PROXY": "http://proxy.test",
    }
    with open_host_secrets(NO_PIP_CONFIG | host_env) as secrets:
        step_env = get_step_environment(secrets)
        index, remote = step_env["PIP_EXTRA_INDEX_URL"].split()
        assert remote == "https://a.test/simple"
        assert (step_env["https_proxy"], step_env["no_proxy"]) == ("http://proxy.test", "127.0.0.1")
        assert fetch_url(fetch_url(step_env["PIP_FIND_LINKS"]).text.split('"')[1]).text == "A"
        link = fetch_url(index + "b/").text.split('"')[1]
        assert link.endswith("#sha256=00")
        assert fetch_url(link).text == "B"
        assert httpx2.head(link, trust_env=False).headers["Content-Length"] == "1"
        assert fetch_url(link.replace("b-1.whl", "notes.txt")).status_code == 404
        assert fetch_url(index + "%2e%2e/files/notes.txt").status_code == 404
        assert fetch_url(httpx2.URL(index).copy_with(path=f"{tmp_path}/index/files/b-1.whl")).status_code == 404
    with pytest.raises(httpx2.ConnectError):
        fetch_url(link)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_pip_settings_are_read_in_windows_encodings(tmp_path, encoding):
    (tmp_path / "pip.conf").write_bytes("[global]\r\nfind-links = /grüß\r\n  /b\r\n".encode(encoding))
    assert read_pip_settings({"PIP_CONFIG_FILE": str(tmp_path / "pip.conf")})["find-links"].split() == ["/grüß", "/b"]
