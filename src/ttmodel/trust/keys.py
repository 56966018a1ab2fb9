"""ECDSA P-256 keys in PEM files."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

lazy from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
lazy from cryptography.hazmat.primitives import hashes, serialization
lazy from cryptography.hazmat.primitives.asymmetric import ec

from ttmodel.errors import AuthenticationError, ConflictError, InvalidFileError, StorageError
from ttmodel.manifest.signature import Signature, encode_signed_message, make_signature
from ttmodel.utils.formatting import decode_text

MAX_BYTES = 100_000
PASSWORD_VARIABLE = "TT_MODEL_KEY_PASSWORD"
KEYGEN_HINT = "`tt-model trust keygen NAME` creates one."
P256_PREFIX = bytes.fromhex("3059301306072a8648ce3d020106082a8648ce3d030107034200")
"""In DER, every public key of this curve is these bytes and then its point."""
# A dataclass evaluates the annotations of its fields, which would run the lazy import. An alias defers it.
type _SigningKey = ec.EllipticCurvePrivateKey


@dataclass(frozen=True)
class PublicKey:
    """A public key in DER form, which is identified by its sha256."""

    der: bytes = field(repr=False)
    name: str = field(default="", compare=False)
    """The name of the file that it was read from."""

    @property
    def id(self) -> str:
        return hashlib.sha256(self.der).hexdigest()

    def has_signed(self, signature: Signature) -> bool:
        """Return whether `signature` names this key and is valid for it."""
        return signature.key_id == self.id and _is_valid_signature(self.der, *signature.envelope)


@dataclass(frozen=True)
class PrivateKey:
    """A key that can sign, with its public key."""

    public: PublicKey
    _key: _SigningKey = field(repr=False)

    def sign(self, payload: bytes) -> Signature:
        """Return the signature of `payload`, in a DSSE envelope."""
        return make_signature(
            self.public.id, payload, self._key.sign(encode_signed_message(payload), ec.ECDSA(hashes.SHA256()))
        )


def read_public_key(path: Path) -> PublicKey:
    """Read the public key in the PEM file `path`."""
    pem = _read_pem(path)
    if b"PRIVATE KEY" in pem:
        raise InvalidFileError(
            f"{path} is a private key", "Use its public key, such as NAME.pub, and keep this file secret."
        )
    try:
        return _convert_public_key(serialization.load_pem_public_key(pem), path)
    except ValueError, UnsupportedAlgorithm:
        raise InvalidFileError(
            f"{path} is not a public key in PEM form", "Use the NAME.pub file of the signer's key."
        ) from None


def read_private_key(path: Path, password: Callable[[], str | None]) -> PrivateKey:
    """Read the private key in the PEM file `path`. `password` is called only for an encrypted key."""
    pem = _read_pem(path)
    if b"PUBLIC KEY" in pem and b"PRIVATE KEY" not in pem:
        raise InvalidFileError(f"{path} is a public key, which cannot sign", "Use the private key, such as NAME.key.")
    if b"SIGSTORE" in pem or b"COSIGN" in pem:
        raise InvalidFileError(f"{path} is in cosign's own format", f"Use a PKCS #8 or SEC 1 key. {KEYGEN_HINT}")
    passphrase = None
    if b"ENCRYPTED" in pem:
        passphrase = password()
        if not passphrase:
            raise AuthenticationError(
                f"{path} needs a passphrase", f"Set {PASSWORD_VARIABLE}, or enter it in a terminal."
            )
    try:
        key = serialization.load_pem_private_key(pem, os.fsencode(passphrase) if passphrase else None)
    except ValueError, TypeError, UnsupportedAlgorithm:
        if passphrase:
            raise AuthenticationError(
                f"The passphrase does not open {path}", f"Check it, and {PASSWORD_VARIABLE}."
            ) from None
        raise InvalidFileError(
            f"{path} is not a private key in PEM form", f"Use an ECDSA P-256 key. {KEYGEN_HINT}"
        ) from None
    public = _convert_public_key(key.public_key(), path)
    assert isinstance(key, ec.EllipticCurvePrivateKey)
    return PrivateKey(public, key)


def generate_key_pair(private: Path, public: Path, password: Callable[[], str | None]) -> PublicKey:
    """Write a new pair of keys. No file is overwritten."""
    for path in (private, public):
        if os.path.lexists(path):
            raise ConflictError(f"{path} already exists", "Choose another name. A key is never overwritten.")
    key = ec.generate_private_key(ec.SECP256R1())
    passphrase = password()
    encryption = (
        serialization.BestAvailableEncryption(os.fsencode(passphrase)) if passphrase else serialization.NoEncryption()
    )
    private_pem = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption)
    public_pem = key.public_key().public_bytes(
        serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    )
    _create_file(private, private_pem, 0o600)
    try:
        _create_file(public, public_pem, 0o644)
    except OSError:
        private.unlink()
        raise
    return _convert_public_key(key.public_key(), public)


def _create_file(path: Path, data: bytes, mode: int) -> None:
    file = os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb")
    try:
        with file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        path.unlink()
        raise OSError(error.errno, error.strerror, str(path)) from error


def _read_pem(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return decode_text(file.read(MAX_BYTES)).encode()
    except OSError as error:
        fix = "Check its owner and mode." if isinstance(error, PermissionError) else f"Check its path. {KEYGEN_HINT}"
        raise StorageError(f"The key {path} cannot be read: {error.strerror}", fix) from None
    except UnicodeError:
        raise InvalidFileError(
            f"{path} is not a key in PEM form", "Convert a DER key with `openssl pkey -inform DER`."
        ) from None


def _convert_public_key(key: object, path: Path) -> PublicKey:
    if not isinstance(key, ec.EllipticCurvePublicKey) or not isinstance(key.curve, ec.SECP256R1):
        raise InvalidFileError(f"{path} is not an ECDSA P-256 key", f"Use a key of that kind. {KEYGEN_HINT}")
    return PublicKey(
        key.public_bytes(serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo),
        os.fsencode(path.stem).decode(errors="replace"),
    )


@lru_cache(maxsize=16)
def _is_valid_signature(der: bytes, payload: bytes, signature: bytes) -> bool:
    """Verify `signature`. Each start under a policy calls this, so it avoids the slow import of the key loaders."""
    try:
        key = ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), der.removeprefix(P256_PREFIX))
        key.verify(signature, encode_signed_message(payload), ec.ECDSA(hashes.SHA256()))
    except InvalidSignature, ValueError:
        return False
    return True
