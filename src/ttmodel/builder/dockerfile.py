"""Reads from an author's Dockerfile what its build depends on: other images, and files of the context."""

import json
import platform
import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ttmodel.errors import suppress_and_log

_HEREDOC = re.compile(r"""(?<!\S)\d*<<-?(["']?)([A-Za-z_][\w.-]*)\1""")
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)(?::?([-+])([^{}]*))?\}")
_ASSIGNMENT = re.compile(r"""(\w+)=(?:"([^"]*)"|'([^']*)'|(\S*))""")


@dataclass(frozen=True)
class Dockerfile:
    """A parsed Dockerfile."""

    text: str
    images: Mapping[str, str]
    """Each image that it uses, as written and with its variables replaced."""
    context_patterns: tuple[str, ...] | None
    """Patterns for the top-level entries of the context that it reads. None means all of them."""

    @property
    def has_workdir(self) -> bool:
        """Whether the last stage has a WORKDIR, or a stage that it starts from."""
        has_workdir_by_stage: dict[str, bool] = {}
        name = ""
        for keyword, _, arguments in _iter_instructions(self.text):
            tokens = arguments.lower().split()
            if keyword == "FROM" and tokens:
                name = tokens[-1] if tokens[2:] else ""
                has_workdir_by_stage[name] = has_workdir_by_stage.get(tokens[0], False)
            elif keyword == "WORKDIR":
                has_workdir_by_stage[name] = True
        return has_workdir_by_stage.get(name, False)

    def with_images(self, substitutes: Mapping[str, str]) -> str:
        """Return the text with each image that is a key of `substitutes` replaced by its value."""
        text = self.text
        for reference, name in self.images.items():
            if name in substitutes:
                pattern = rf"(^[ \t]*FROM(?:[\s\\`]+--\S+)*[\s\\`]+|[-,=]from=){re.escape(reference)}(?![^\s,])"
                text = re.sub(pattern, rf"\g<1>{substitutes[name]}", text, flags=re.IGNORECASE | re.MULTILINE)
        return text


def parse_dockerfile(text: str) -> Dockerfile:
    """Parse the Dockerfile `text`. Syntax errors are left for the builder to report."""
    variables = _get_platform_variables()
    stages = {"scratch"}
    in_stage = False
    references: list[str] = []
    sources: list[str] = []
    for keyword, flags, arguments in _iter_instructions(text):
        tokens = arguments.split()
        if keyword == "ARG" and not in_stage:
            variables |= {
                name: _expand_variables("".join(value), variables) for name, *value in _ASSIGNMENT.findall(arguments)
            }
        elif keyword == "FROM" and tokens:
            in_stage = True
            references.append(tokens[0])
            stages.update(name.lower() for name in tokens[2:] if name != tokens[0])
        elif keyword in ("COPY", "ADD"):
            origins = _get_flag_values(flags, "--from=")
            references += origins
            if not origins:
                sources += _parse_copy_sources(arguments)
        elif keyword == "ONBUILD":
            sources.append(".")
        mount_references, mount_sources = _parse_mounts(flags)
        references += mount_references
        sources += mount_sources
    return Dockerfile(text, _resolve_images(references, variables, stages), _get_top_level_patterns(sources))


def _get_flag_values(flags: list[str], prefix: str) -> list[str]:
    return [flag.removeprefix(prefix) for flag in flags if flag.startswith(prefix)]


def _parse_mounts(flags: list[str]) -> tuple[list[str], list[str]]:
    """Return the images or stages, and the context paths, that the `--mount` flags read."""
    references = []
    sources = []
    for mount in _get_flag_values(flags, "--mount="):
        fields = dict(field.lower().partition("=")[::2] for field in mount.split(","))
        origin = re.search(r"(?:^|,)from=([^,]+)", mount)
        if origin:
            references.append(origin[1])
        elif fields.get("type", "bind") not in ("cache", "secret", "ssh", "tmpfs"):
            source = re.search(r"(?:^|,)(?:source|src)=([^,]+)", mount)
            sources.append(source[1] if source else ".")
    return references, sources


def _resolve_images(references: list[str], variables: Mapping[str, str], stages: set[str]) -> dict[str, str]:
    """Return the expanded name of each reference that is an image, and not the name or index of a stage."""
    images = {}
    for reference in references:
        name = _expand_variables(reference, variables).strip("\"'")
        if re.fullmatch(r"\w[\w./:@-]*", name) and name.lower() not in stages and not name.isdigit():
            images[reference] = name
    return images


def _get_top_level_patterns(sources: list[str]) -> tuple[str, ...] | None:
    """Return the first component of each source, or None if one is the whole context or is not a literal pattern."""
    patterns = [posixpath.normpath(f"/{source}").lstrip("/").partition("/")[0] for source in sources]
    if not all(patterns) or any(re.search(r"""[$\\`"'\[]""", source) for source in sources):
        return None
    return tuple(dict.fromkeys(patterns))


def _get_platform_variables() -> dict[str, str]:
    machine = platform.machine()
    architecture = {"x86_64": "amd64", "aarch64": "arm64"}.get(machine, machine)
    values = {"OS": "linux", "ARCH": architecture, "PLATFORM": f"linux/{architecture}"}
    return {prefix + name: value for prefix in ("BUILD", "TARGET") for name, value in values.items()}


def _iter_instructions(text: str) -> Iterator[tuple[str, list[str], str]]:
    """Yield each instruction's keyword, leading flags and arguments. Comments and here-documents are skipped."""
    escape = "`" if re.match(r"(#.*=.*\n)*#\s*escape\s*=\s*`", text, re.IGNORECASE) else "\\"
    lines = iter(text.split("\n"))
    continued_text = ""
    for line in lines:
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        if line.rstrip().endswith(escape):
            continued_text += line.rstrip()[:-1]
            continue
        match = re.fullmatch(r"\s*(\S+)((?:\s+--\S+)*)\s*(.*)", continued_text + line, re.DOTALL)
        assert match
        keyword = match[1].upper()
        flags = match[2].split()
        arguments = match[3]
        continued_text = ""
        yield keyword, flags, arguments
        for heredoc in _HEREDOC.finditer(arguments):
            before = arguments[: heredoc.start()]
            if keyword not in ("RUN", "COPY", "ADD") or before.count('"') % 2 or before.count("'") % 2:
                continue
            if not any(body_line.lstrip("\t") == heredoc[2] for body_line in lines):
                yield "COPY", [], ". ."  # It was not a here-document, so the rest may read anything.


def _parse_copy_sources(arguments: str) -> list[str]:
    with suppress_and_log(ValueError):
        tokens = json.loads(arguments)
        if isinstance(tokens, list):
            return list(map(str, tokens[:-1]))
    return [token for token in arguments.split()[:-1] if not token.startswith("<<")]


def _expand_variables(text: str, variables: Mapping[str, str]) -> str:
    def substitute_variable(match: re.Match[str]) -> str:
        value = variables.get(match[1] or match[2])
        if match[3] == "+":
            return match[4] if value else ""
        return value or match[4] or ""

    return _VARIABLE.sub(substitute_variable, text)
