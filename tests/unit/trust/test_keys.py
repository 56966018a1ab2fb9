import subprocess

import pytest

from ttmodel.errors import ConflictError, Error, InvalidFileError
from ttmodel.trust.keys import generate_key_pair, read_private_key, read_public_key


def run_openssl(directory, command):
    subprocess.run(["openssl", *command.split()], cwd=directory, check=True, capture_output=True)


@pytest.mark.parametrize(
    ("command", "password"),
    [
        ("ecparam -name prime256v1 -genkey -out key", None),
        ("genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out key", "not needed"),
        ("genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -aes256 -pass pass:sésame -out key", "sésame"),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_openssl_key_signs_in_any_text_encoding(tmp_path, command, password, encoding):
    run_openssl(tmp_path, command)
    run_openssl(tmp_path, "pkey -in key -passin pass:sésame -pubout -out lab.pub")
    for path in (tmp_path / "key", tmp_path / "lab.pub"):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    signature = read_private_key(tmp_path / "key", lambda: password).sign(b"payload")
    assert read_public_key(tmp_path / "lab.pub").has_signed(signature)
    assert not generate_key_pair(tmp_path / "other", tmp_path / "other.pub", lambda: None).has_signed(signature)


@pytest.mark.parametrize(
    ("command", "password", "cause"),
    [
        ("ecparam -name secp384r1 -genkey -out key", None, "not an ECDSA P-256 key"),
        ("genpkey -algorithm ed25519 -out key", None, "not an ECDSA P-256 key"),
        ("genpkey -algorithm ed25519 -aes256 -pass pass:right -out key", None, "needs a passphrase"),
        ("genpkey -algorithm ed25519 -aes256 -pass pass:right -out key", "wrong", "does not open"),
        ("ecparam -name prime256v1 -genkey -noout -outform DER -out key", None, "in PEM form"),
        ("rand -hex -out key 9", None, "not a private key"),
        ("version", None, "cannot be read"),
    ],
)
def test_unusable_private_key_is_reported_with_its_cause(tmp_path, command, password, cause):
    run_openssl(tmp_path, command)
    with pytest.raises(Error, match=cause):
        read_private_key(tmp_path / "key", lambda: password)


def test_a_new_key_is_private_and_overwrites_neither_file(tmp_path):
    private_path = tmp_path / "lab.key"
    public_path = tmp_path / "lab.pub"
    key = generate_key_pair(private_path, public_path, lambda: "secret")
    assert private_path.stat().st_mode & 0o777 == 0o600
    assert read_private_key(private_path, lambda: "secret").public == key == read_public_key(public_path)
    with pytest.raises(InvalidFileError, match="is a private key"):
        read_public_key(private_path)
    with pytest.raises(InvalidFileError, match="is a public key"):
        read_private_key(public_path, lambda: None)
    private_path.unlink()
    with pytest.raises(ConflictError, match=r"lab\.pub already exists"):
        generate_key_pair(private_path, public_path, lambda: None)
    assert not private_path.exists()
    assert read_public_key(public_path) == key
