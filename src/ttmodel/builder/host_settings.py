"""The host's proxy, pip and CA settings, as the two secrets that a build's steps read."""

import configparser
import re
import shlex
import ssl
import sys
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from ttmodel.builder.local_index import LocalIndex
from ttmodel.errors import InvalidFileError, suppress_and_log
from ttmodel.utils.formatting import decode_text

_CA_IN_BUILD = "/.tt-host-ca"  # The Dockerfiles mount the secret here.
_TORCH_INDEX = "https://download.pytorch.org/whl/cpu"
_CA_VARIABLES = ("PIP_CERT", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO")
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy", "no_proxy")
_PIP_LOCATIONS = ("index-url", "extra-index-url", "find-links")
_PIP_VALUES = ("no-index", "trusted-host", "proxy", "timeout", "default-timeout", "retries")
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----.+?-----END CERTIFICATE-----", re.DOTALL)
_MAX_SECRET_BYTES = 500 * 1024  # BuildKit's limit for one secret.


@contextmanager
def open_host_secrets(environ: Mapping[str, str]) -> Iterator[dict[str, bytes]]:
    """Yield the secrets by id. Until the block ends, serve the local directories that pip's settings name."""
    pip = read_pip_settings(environ)
    certificates = _build_ca_bundle(environ, pip)
    variables = get_proxy_variables(environ)
    variables |= {_format_variable_name(key): " ".join(pip[key].split()) for key in _PIP_VALUES if key in pip}
    if certificates:
        variables |= dict.fromkeys(_CA_VARIABLES, _CA_IN_BUILD)
    with closing(LocalIndex()) as index:
        for key in _PIP_LOCATIONS:
            if key in pip:
                variables[_format_variable_name(key)] = " ".join(
                    _get_build_url(location, index) for location in pip[key].split()
                )
        torch_location = get_torch_index(environ)
        variables["TT_MODEL_TORCH_INDEX"] = _get_build_url(torch_location, index) if torch_location else ""
        mirror = environ.get("UV_PYTHON_INSTALL_MIRROR")
        if mirror:
            variables["UV_PYTHON_INSTALL_MIRROR"] = _get_build_url(mirror, index)
        if index.is_running:
            _bypass_proxy_for_loopback(variables)
        script = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())
        # Some BuildKit versions treat an empty secret as missing.
        yield {"host-env": script.encode(errors="surrogateescape") + b"\n", "host-ca": certificates + b"\n"}


def get_torch_index(environ: Mapping[str, str]) -> str:
    """Return the index of PyTorch's CPU builds, or an empty string if pip's indexes should supply them."""
    return environ.get("TT_MODEL_TORCH_INDEX", _TORCH_INDEX)


def read_pip_settings(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the settings that `pip install` would use on this host: from its files, then from `environ`."""
    sections: dict[str, dict[str, str]] = {"global": {}, "install": {}}
    for path in _list_pip_config_files(environ):
        parser = configparser.RawConfigParser()
        try:
            with suppress_and_log(OSError):
                parser.read_file(decode_text(path.read_bytes()).splitlines())
        except configparser.Error, UnicodeDecodeError:
            # The parser's message quotes the line, which may contain the password of an index.
            raise InvalidFileError(f"The pip settings in {path} cannot be read", "Fix or remove that file.") from None
        for name, values in sections.items():
            if parser.has_section(name):
                values |= {_normalize_key(key): value for key, value in parser.items(name)}
    from_variables = {_normalize_key(name[4:]): value for name, value in environ.items() if name.startswith("PIP_")}
    layers = (*sections.values(), from_variables)
    return {key: value for layer in layers for key, value in layer.items() if value.strip()}


def _list_pip_config_files(environ: Mapping[str, str]) -> list[Path]:
    config_file = environ.get("PIP_CONFIG_FILE")
    if config_file == "/dev/null":
        return []
    config_directories = (environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")
    files = [*(Path(directory, "pip/pip.conf") for directory in config_directories), Path("/etc/pip.conf")]
    if not (config_file and Path(config_file).exists()):
        home = Path(environ.get("HOME") or Path.home())
        files += [home / ".pip/pip.conf", Path(environ.get("XDG_CONFIG_HOME") or home / ".config", "pip/pip.conf")]
    files.append(Path(sys.prefix, "pip.conf"))
    if config_file:
        files.append(Path(config_file))
    return files


def _normalize_key(name: str) -> str:
    return name.lower().replace("_", "-").removeprefix("--")


def _format_variable_name(key: str) -> str:
    return "PIP_" + key.upper().replace("-", "_")


def get_proxy_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the proxy variables in lower and upper case, because apt reads only one form and some tools the other."""
    variables = {}
    for name in _PROXY_VARIABLES:
        value = environ.get(name) or environ.get(name.upper())
        if value:
            variables[name] = value
            variables[name.upper()] = value
    return variables


def _bypass_proxy_for_loopback(variables: dict[str, str]) -> None:
    # pip's own `proxy` setting ignores no_proxy, so use the proxy variables instead.
    proxy = variables.pop("PIP_PROXY", None)
    if proxy:
        variables |= dict.fromkeys(("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"), proxy)
    if variables.get("no_proxy") != "*":
        no_proxy = ",".join(filter(None, (variables.get("no_proxy"), "127.0.0.1")))
        variables |= {"no_proxy": no_proxy, "NO_PROXY": no_proxy}


def _get_build_url(location: str, index: LocalIndex) -> str:
    url = urlsplit(location)
    if url.scheme not in ("", "file"):
        return location
    path = Path(url2pathname(url.path)) if url.scheme else Path(location).expanduser()
    return index.add_path(path)


def _build_ca_bundle(environ: Mapping[str, str], pip: Mapping[str, str]) -> bytes:
    """Return the CA certificates that the host trusts, without duplicates. Configured ones come first."""
    configured_paths = [pip.get("cert"), *(environ.get(name) for name in _CA_VARIABLES)]
    system_paths = [ssl.get_default_verify_paths().openssl_cafile, "/etc/ssl/certs/ca-certificates.crt"]
    certificates: dict[bytes, bytes] = {}
    for name in dict.fromkeys(filter(None, (*configured_paths, *system_paths))):
        path = Path(name).expanduser()
        files = sorted(path.iterdir()) if path.is_dir() else [path]
        for file in files:
            with suppress_and_log(OSError):
                certificates |= {b"".join(pem.split()): pem for pem in _CERTIFICATE.findall(file.read_bytes())}
    bundle = b""
    for pem in certificates.values():
        if len(bundle) + len(pem) + 2 < _MAX_SECRET_BYTES:
            bundle += pem + b"\n"
    return bundle
