"""A package's README.md: the front matter that the Hub indexes, and the sections that people read.

Any valid manifest can be rendered. The schema allows anything in `card` and most of `built`, so each value is checked.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import yaml

from ttmodel.cards.card_commands import PORT, get_model_name, render_example_requests, render_launch_flags
from ttmodel.cards.card_provenance import format_hub_link, render_provenance
from ttmodel.cards.card_results import (
    NOT_STATED,
    PERFORMANCE_TITLE,
    RESULTS_TITLE,
    get_default_performance_text,
    render_results_section,
)
from ttmodel.cards.front_matter import retarget_commands
from ttmodel.cards.markdown import format_code, format_code_block, render_table, sanitize_blocks
from ttmodel.launch.overrides import TRUST_FLAG, iter_flags
from ttmodel.launch.readiness_probe import get_readiness_probe
from ttmodel.manifest.kinds import KINDS
from ttmodel.manifest.measurements import has_measured_speed
from ttmodel.manifest.model import PACKAGE_TAG, Guard, Manifest, is_commit
from ttmodel.manifest.profiles import Profile
from ttmodel.utils.formatting import format_list, format_size
from ttmodel.validation.json_parser import get_nested_text
from ttmodel.validation.schema import matches_definition

VENDOR_NAMES = {"tenstorrent": "Tenstorrent ", "gaudi": "Intel ", "nvidia": "NVIDIA ", "cpu": ""}


@dataclass(frozen=True)
class Card:
    """The input of every section."""

    manifest: Manifest
    repo: str
    """The package that the card's commands name."""

    def get_text(self, *path: str) -> str:
        """Return the text at `path` in the manifest's `card`, or an empty string."""
        return get_nested_text(self.manifest.document, "container", "card", *path)

    def render_text(self, key: str, prefix: str = "") -> str:
        """Return the author's Markdown under `key`, sanitized and after `prefix`, or an empty string."""
        text = self.get_text(key)
        if not text:
            return ""
        if self.manifest.repo:
            text = retarget_commands(text, self.manifest.repo, self.repo)
        return sanitize_blocks(prefix + text)

    @property
    def is_on_hub(self) -> bool:
        return matches_definition("repo", self.repo)

    @property
    def image_size(self) -> int | None:
        """The download size that the manifest states."""
        size = (self.manifest.document.get("extensions") or {}).get("image", {}).get("size")
        return size if size and size < 1e18 else None

    @property
    def weights_size(self) -> int | None:
        """The size of the weights that `package` found on the Hub."""
        size = self.manifest.document["container"].get("built", {}).get("weights_size")
        return size if type(size) is int and 0 < size < 1e18 else None

    @property
    def upstream_cannot_serve(self) -> bool:
        return self.manifest.vendor == "tenstorrent" and self.manifest.extensions.version > 1

    @property
    def hardware(self) -> str:
        labels = dict.fromkeys(_normalize_tag(profile.hardware or "") for profile in self.manifest.profiles)
        return VENDOR_NAMES[self.manifest.vendor] + (
            _join_with_conjunction(filter(None, labels), "or") or self.manifest.arch
        )


def render_card(manifest: Manifest, repo: str | None = None) -> str:
    """Return the model card of `manifest`. `repo` is where it is published, if that differs from `manifest.repo`."""
    card = Card(manifest, repo or manifest.repo or manifest.name)
    front_matter = yaml.safe_dump(_build_front_matter(card), sort_keys=False, allow_unicode=True)
    blocks = [f"---\n{front_matter}---", *_render_introduction(card)]
    for title, render_section in SECTIONS.items():
        body = list(filter(None, render_section(card)))
        if body:
            blocks += [f"## {title}", *body]
    return "\n\n".join(filter(None, blocks)) + "\n"


def find_missing_catalog_fields(manifest: Manifest) -> list[str]:
    """Return the missing fields that the catalog requires. A sweep that still applies replaces `performance`."""
    card = Card(manifest, manifest.name)
    required = ("limitations",) if has_measured_speed(manifest) else ("performance", "limitations")
    return [f"card.{key}" for key in required if not card.get_text(key)]


def _build_front_matter(card: Card) -> dict[str, Any]:
    """Return the valid metadata of `card`. The Hub rejects the whole upload if one value is invalid."""
    manifest = card.manifest
    default_task = "text-generation" if KINDS[manifest.kind].serves_openai else None
    hardware = (_normalize_tag(profile.hardware or "") for profile in manifest.profiles)
    fields: dict[str, Any] = {
        "tags": sorted({"tt-model-cache", PACKAGE_TAG, manifest.arch, manifest.kind, *hardware} - {""}),
        "license": _normalize_tag(card.get_text("license", "id")),
    }
    if fields["license"] == "other":
        link = card.get_text("license", "link")
        fields["license_name"] = re.sub(r"[^a-z0-9.]+", "-", card.get_text("license", "name").lower()).strip("-")
        fields["license_link"] = link if re.fullmatch(r"https://[!-~]+|LICENSE(\.md)?", link) else None
    fields["pipeline_tag"] = _normalize_tag(card.get_text("pipeline_tag")) or default_task
    fields["base_model"] = [repo_id for repo_id in _get_base_models(manifest) if repo_id.lower() != card.repo.lower()]
    return {key: value for key, value in fields.items() if value}


def _get_base_models(manifest: Manifest) -> list[str]:
    declared = (manifest.document["container"].get("card") or {}).get("base_model")
    entries = declared if isinstance(declared, list) else [declared]
    ids = [text for text in map(get_nested_text, entries) if matches_definition("repo", text)]
    # The Hub finds the packages that serve a model by this field.
    served = manifest.weights
    if served and served.repo_type == "model" and served.repo_id.lower() not in map(str.lower, ids):
        ids.append(served.repo_id)
    return ids


def _render_introduction(card: Card) -> Iterable[str]:
    manifest = card.manifest
    yield f"# {manifest.name} on {card.hardware}"
    yield _render_attribution(card)
    yield card.render_text("description")
    yield _describe_capacity(card)
    plain = manifest.extensions.plain
    if plain:
        quantised = f", in the quantisation {format_code(plain.quantisation)}," if plain.quantisation else ""
        origin = f"the runtime of {format_code(plain.runtime)}" if plain.runtime else "a prebuilt image"
        yield f"tt-model paired these weights{quantised} with {origin} (manifest schema 5.1). No recipe was built."
    else:
        release = format_code(manifest.document["producer"]["tt_kernel_version"])
        yield f"Packaged with tt-model {release} (manifest schema 5.1)."


def _render_attribution(card: Card) -> str:
    attribution = card.render_text("attribution")
    if attribution:
        return "\n".join(f"> {line}".rstrip() for line in attribution.expandtabs(4).split("\n"))
    weights = card.manifest.weights
    if not weights:
        return ""
    revision = f" at revision `{str(weights.revision)[:8]}`" if is_commit(weights.revision) else ""
    return f"> Serves {format_hub_link(weights)}{revision}. Its own card describes how it was trained and evaluated."


def _describe_capacity(card: Card) -> str:
    hardware = f"Runs on {card.hardware}"
    if len(card.manifest.profiles) > 1:
        return f"{hardware}: see the [serving profiles](#serving-profiles)."
    profile = card.manifest.default_profile
    if profile.mesh_device:
        hardware += f" (mesh {format_code(profile.mesh_device)})"
    context = _format_limit(profile.max_model_len, "with a context of {} tokens")
    if profile.max_num_seqs == 1:
        concurrency = "one request at a time"
    else:
        concurrency = _format_limit(profile.max_num_seqs, "up to {} requests at once")
    return f"{format_list(filter(None, (hardware, context, concurrency)))}."


def _render_summary(card: Card) -> Iterable[str]:
    manifest = card.manifest
    licence = card.get_text("license", "name") or card.get_text("license", "id")
    link = card.get_text("license", "link")
    if re.fullmatch(r"https?://[^\s<>()\\]+", link):
        licence = f"[{licence or 'Terms'}]({link})"
    rows = {
        "Hardware": card.hardware,
        "Context": _format_limit(max(profile.max_model_len or 0 for profile in manifest.profiles), "up to {} tokens"),
        "Architecture": card.get_text("architecture"),
        "Image": f"{format_size(card.image_size)} to download" if card.image_size else "",
        "Weights": format_size(card.weights_size) if card.weights_size else "",
        "Licence": licence,
        "Status": card.get_text("status"),
    }
    yield render_table(list(rows), [list(rows.values())])


def _render_intended_use(card: Card) -> Iterable[str]:
    yield card.render_text("intended_use")
    yield card.render_text("out_of_scope_use", "**Out of scope**\n\n")


def _describe_driver_range(minimum: str | None, maximum: str | None) -> str:
    if minimum == maximum:
        return minimum or ""
    bounds = []
    if minimum:
        bounds.append(f"{minimum} or later")
    if maximum:
        bounds.append(f"{maximum} or earlier")
    return format_list(bounds)


def _render_prerequisites(card: Card) -> Iterable[str]:
    extensions = card.manifest.extensions
    items = ["- tt-model, and Docker or Podman", f"- Hardware: {card.hardware}"]
    driver = _describe_driver_range(extensions.min_driver_version, extensions.max_driver_version)
    if driver:
        items.append(f"- Driver: {driver}")
    yield "\n".join(items)
    if card.upstream_cannot_serve:
        yield (
            "Upstream (Tenstorrent's tt-model-manager) cannot serve this package, because it uses version 2 of"
            " `extensions`. Serve it with tt-model."
        )
    yield card.render_text("prerequisites")


def _render_quickstart(card: Card) -> Iterable[str]:
    manifest = card.manifest
    plain = manifest.extensions.plain
    if plain and plain.remote_code:
        yield format_code_block(f"tt-model serve {card.repo} -- {TRUST_FLAG}", "sh")
        yield "The flag lets the server run the Python code that comes with the weights. Read that code first."
    else:
        yield format_code_block(f"tt-model serve {card.repo}", "sh")
    yield _describe_startup(manifest)
    commands = f"To download ahead of time, run `tt-model pull {card.repo} --with-weights`."
    if manifest.vendor == "tenstorrent" and card.is_on_hub and not card.upstream_cannot_serve:
        commands += f" With the Tenstorrent CLI, run `tt serve {card.repo}`."
    yield commands
    yield card.render_text("quickstart")


def _describe_startup(manifest: Manifest) -> str:
    downloads = "the image"
    weights = _join_with_conjunction(map(format_hub_link, manifest.all_weights), "and")
    if weights:
        downloads += f" and, into your Hugging Face cache, the weights of {weights}"
    server = "an OpenAI-compatible server" if KINDS[manifest.kind].serves_openai else "the server"
    sentences = [f"This downloads {downloads}.", f"It then starts {server} on port {PORT}, or on the next free one."]
    if manifest.vendor == "tenstorrent":
        sentences.append("The first start compiles kernels for your device, which takes several minutes.")
    sentences.append(f"The server is ready when {_describe_readiness(manifest)}.")
    return " ".join(sentences)


def _describe_readiness(manifest: Manifest) -> str:
    probe = get_readiness_probe(manifest)
    health_condition = f"{format_code(probe.path)} responds with 200"
    if not probe.ready_line or probe.kind.loads_gguf:
        return health_condition
    log_condition = f"it logs {format_code(probe.ready_line)}"
    return f"{health_condition}, or {log_condition}" if probe.health_path and probe.kind.is_custom else log_condition


def _render_profiles(card: Card) -> Iterable[str]:
    def make_row(profile: Profile) -> tuple[str, ...]:
        return (
            format_code(profile.name) + (" (default)" if profile is card.manifest.default_profile else ""),
            profile.hardware or "",
            profile.mesh_device or "",
            _format_limit(profile.max_model_len),
            _format_limit(profile.max_num_seqs),
            profile.description or "",
        )

    profiles = card.manifest.profiles
    if len(profiles) > 1:
        yield "All profiles use the same image. Choose one with `--profile`."
    if len(profiles) > 1 or profiles[0].description:
        yield render_table(
            ("Profile", "Hardware", "Mesh", "Context", "Sequences", "Description"), map(make_row, profiles)
        )


def _render_capabilities(card: Card) -> Iterable[str]:
    manifest = card.manifest
    if KINDS[manifest.kind].serves_openai and manifest.weights:
        yield (
            f"The server provides the OpenAI API at `http://127.0.0.1:{PORT}/v1`, or on the port that `serve` reports."
            f" In a request, `model` is {format_code(get_model_name(manifest))}."
        )
        tools = _describe_parsers(manifest, lambda profile: profile.tool_parser, "--tool-call-parser")
        if tools:
            yield f"Tool calling is enabled, with the parser {tools}: a request with `tools` can get `tool_calls` back."
        reasoning = _describe_parsers(manifest, lambda profile: profile.reasoning_parser, "--reasoning-parser")
        if reasoning:
            yield f"Reasoning is returned separately from the answer, by the parser {reasoning}."
    yield card.render_text("usage")


def _describe_parsers(manifest: Manifest, get_declared_parser: Callable[[Profile], str | None], flag: str) -> str:
    """Return the parsers in use, each with the names of its profiles unless every profile uses it."""
    profiles_by_parser: dict[str, list[str]] = {}
    for profile in manifest.profiles:
        parser = dict(iter_flags(profile.args)).get(flag) or get_declared_parser(profile)
        if parser:
            profiles_by_parser.setdefault(parser, []).append(format_code(profile.name))
    descriptions = []
    for parser, names in profiles_by_parser.items():
        description = format_code(parser)
        if len(names) < len(manifest.profiles):
            description += f" (in {format_list(names)})"
        descriptions.append(description)
    return _join_with_conjunction(descriptions, "or")


def _render_guards(card: Card) -> Iterable[str]:
    guards = card.manifest.extensions.guards
    if guards:
        yield "`serve` refuses these overrides, unless you add `--force`."
        rows = (
            (format_code(guard.env or guard.flag or ""), _describe_rejected_values(guard), guard.reason)
            for guard in guards
        )
        yield render_table(("Setting", "Value", "Why"), rows)


def _describe_rejected_values(guard: Guard) -> str:
    allowed = f" except {_join_with_conjunction(map(format_code, guard.allowed), 'and')}" if guard.allowed else ""
    return (format_list(map(format_code, guard.values)) or "any") + allowed


def _render_feedback(card: Card) -> Iterable[str]:
    if card.is_on_hub:
        yield f"To reach the package's author, [open a discussion](https://huggingface.co/{card.repo}/discussions)."


def _normalize_tag(text: str) -> str:
    return re.sub(r"[^a-z0-9.+_]+", "-", text.lower()).strip("-")


def _format_limit(number: int | None, phrase: str = "{}") -> str:
    return phrase.format(f"{number:,}") if number and number > 0 else ""


def _join_with_conjunction(items: Iterable[str], conjunction: str) -> str:
    *leading, last = list(items) or [""]
    return f"{format_list(leading)} {conjunction} {last}" if leading else last


SECTIONS: Mapping[str, Callable[[Card], Iterable[str]]] = {
    "At a glance": _render_summary,
    "Intended use": _render_intended_use,
    "Prerequisites": _render_prerequisites,
    "Quickstart": _render_quickstart,
    "Example requests": lambda card: render_example_requests(card.manifest),
    "Serving profiles": _render_profiles,
    "Launch flags": lambda card: render_launch_flags(card.manifest),
    "Capabilities": _render_capabilities,
    PERFORMANCE_TITLE: lambda card: [card.render_text("performance") or get_default_performance_text(card.manifest)],
    RESULTS_TITLE: lambda card: [render_results_section(card.manifest)],
    "Limitations": lambda card: [card.render_text("limitations") or NOT_STATED],
    "What not to do": _render_guards,
    "Risks": lambda card: [card.render_text("risks")],
    "Licensing": lambda card: [card.render_text("licensing")],
    "Related packages": lambda card: [card.render_text("related")],
    "Feedback": _render_feedback,
    "Provenance": lambda card: render_provenance(card.manifest),
}
"""The sections in order. Each yields blocks of Markdown, and is left out if all are empty."""
