"""How a package is named: `ORG/NAME[@REV]` on the Hub, `oci://HOST/REPO[:TAG|@DIGEST]` in a registry."""

import re
from dataclasses import dataclass, replace
from urllib.parse import unquote

from ttmodel.errors import UsageError
from ttmodel.manifest.quantisation import is_quantisation, parse_quantisation
from ttmodel.validation.schema import matches_definition

REGISTRY_SCHEME = "oci://"
_COMPONENT = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
_REGISTRY_PATTERN = re.compile(
    rf"{REGISTRY_SCHEME}(?P<host>[A-Za-z0-9][A-Za-z0-9.-]*(?::[0-9]{{1,5}})?)(?P<path>(?:/{_COMPONENT})+)"
    r"(?::(?P<tag>\w[\w.-]{0,127}))?(?:@(?P<digest>sha256:[0-9a-f]{64}))?",
    re.ASCII,
)
_QUANTISED_PATTERN = re.compile(r"([^:]+):([^:@]+)(@[^:]+)?")
_HUB_PAGE_PATTERN = re.compile(
    r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/(?P<name>[^/?#]+/[^/?#]+)"
    r"(?:/(?:tree|commit|blob|resolve)/(?P<revision>refs/pr/[0-9]+|[^/?#]+)(?P<file>/[^?#]*)?|/[^?#]*)?(?:[?#].*)?",
    re.IGNORECASE,
)


class UnexpectedTagError(UsageError):
    """A package on the Hub was written like an image, as NAME:TAG."""


@dataclass(frozen=True)
class Reference:
    """A package's name with an optional revision."""

    name: str
    """A package's id, or a short `NAME` that is resolved against the installed packages."""
    revision: str | None = None
    quantisation: str | None = None
    """Selects among the GGUF files of a plain model."""

    def __str__(self) -> str:
        if not self.revision:
            return self.name
        is_tag = self.is_registry and ":" not in self.revision
        separator = ":" if is_tag else "@"
        return f"{self.name}{separator}{self.revision}"

    @property
    def is_short_name(self) -> bool:
        return "/" not in self.name

    @property
    def is_registry(self) -> bool:
        return self.name.startswith(REGISTRY_SCHEME)

    @property
    def repository(self) -> str:
        return self.name.removeprefix(REGISTRY_SCHEME)

    @property
    def default_revision(self) -> str:
        """The revision that applies if none is specified. Requesting it removes a pin."""
        return "latest" if self.is_registry else "main"

    def matches_id(self, package_id: str) -> bool:
        """Return whether this reference names `package_id`. The comparison ignores case, as the Hub does."""
        expected = package_id.rpartition("/")[2] if self.is_short_name else package_id
        return self.name.lower() == expected.lower()


def is_url(text: str) -> bool:
    """Return whether `text` is a registry reference or a web URL, and therefore not a path."""
    return text.startswith((REGISTRY_SCHEME, "http://", "https://")) or bool(_HUB_PAGE_PATTERN.fullmatch(text))


def is_path_like(text: str) -> bool:
    """Return whether `text` is written as a path, without accessing the file system."""
    has_path_suffix = text.endswith(("/", ".json", ".yaml", ".yml")) and not is_url(text)
    return text.startswith((".", "/", "~")) or has_path_suffix


def parse_reference(text: str) -> Reference:
    """Parse a Hub id, a short name, a registry reference or the URL of a Hub page. Raises `UsageError`."""
    page = _HUB_PAGE_PATTERN.fullmatch(text)
    if page:
        return _parse_hub_page(page)
    if text.startswith(("http://", "https://")):
        fix = "Write ORG/NAME for the Hub, or oci://HOST/REPO:TAG for a registry."
        raise UsageError(f"`{text}` is not the page of a model or a package on the Hub", fix)
    if text.startswith(REGISTRY_SCHEME):
        return _parse_registry_reference(text)
    match = _QUANTISED_PATTERN.fullmatch(text)
    if match and is_quantisation(match[2]):
        name, quantisation, revision_suffix = match.groups("")
        return replace(parse_reference(name + revision_suffix), quantisation=quantisation)
    return _parse_hub_reference(text)


def _parse_registry_reference(text: str) -> Reference:
    match = _REGISTRY_PATTERN.fullmatch(text)
    if not match:
        raise UsageError(
            f"`{text}` is not a valid registry reference",
            "Write oci://HOST/REPO:TAG or oci://HOST/REPO@sha256:HEX, with REPO in lower case.",
        )
    return Reference(f"{REGISTRY_SCHEME}{match['host'].lower()}{match['path']}", match["digest"] or match["tag"])


def _parse_hub_reference(text: str) -> Reference:
    name, at_sign, revision = text.partition("@")
    untagged_name, _, tag = text.rpartition(":")
    if not at_sign and _is_hub_name(untagged_name) and matches_definition("revision", tag):
        suggestion = untagged_name if tag == "latest" else f"{untagged_name}@{tag}"
        raise UnexpectedTagError(
            f"`{text}` has a tag, but only a package in a registry (oci://HOST/REPO:TAG) has one",
            f"Did you mean `{suggestion}`? A revision on the Hub follows an `@`.",
        )
    if not _is_hub_name(name):
        raise UsageError(
            f"`{text}` is not a package's name, and there is no such file or directory",
            "Use ORG/NAME[@REVISION], oci://HOST/REPO[:TAG], an installed package's NAME, or a staged directory.",
        )
    if at_sign and not matches_definition("revision", revision):
        raise UsageError(f"`{revision}` is not a revision", f"Write {name}@ and then a commit, branch or tag.")
    return Reference(name, revision or None)


def _is_hub_name(name: str) -> bool:
    """Return whether `name` is a valid `ORG/NAME` or short `NAME`."""
    return matches_definition("repo", name if "/" in name else f"org/{name}")


def _parse_hub_page(page: re.Match[str]) -> Reference:
    """Return the reference in the URL of a Hub page. The page of a GGUF file also selects its quantisation."""
    section = page["name"].partition("/")[0]
    if section in ("datasets", "spaces", "collections", "papers"):
        raise UsageError(f"`{page[0]}` is one of the Hub's {section}", "Name a model or a package as ORG/NAME.")
    text = page["name"].removesuffix(".git")
    revision = unquote(page["revision"] or "main")
    if revision != "main":
        text += f"@{revision}"
    reference = parse_reference(text)
    file_path = unquote(page["file"] or "")
    if file_path.lower().endswith(".gguf"):
        return replace(reference, quantisation=parse_quantisation(file_path))
    return reference
