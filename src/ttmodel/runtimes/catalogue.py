"""Reads Tenstorrent's catalogue of prebuilt images, and chooses the entry for a model and a host.

The catalogue is untrusted. Only names and counts are taken from it, and each image looks up its own settings.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ttmodel.errors import Error, UnsupportedModelError
from ttmodel.launch.host_info import HostInfo
from ttmodel.manifest.hardware import parse_mesh_shape
from ttmodel.runtimes.catalogue_boards import DEVICES, CatalogueDevice
from ttmodel.runtimes.catalogue_image import get_single_chip_env, make_image_template
from ttmodel.runtimes.template import ImageSettings, Template
from ttmodel.validation.json_parser import get_nested_value, parse_json
from ttmodel.validation.schema import format_value, matches_definition

MAX_MEGABYTES = 20
MIN_SUPPORTED_RELEASE = (0, 11)
"""The images of earlier releases have a different command line, which Tenstorrent's launcher no longer supports."""
_FIX = "Set TT_MODEL_SPECS to a release_model_spec.json of tt-inference-server, or unset it."
_UNSUPPORTED_IMAGE_FIX = "Give an image that has vLLM with --image, or find a package with `tt-model search`."
_NAME_PATTERN = "[A-Za-z0-9]+([_.-][A-Za-z0-9]+){0,15}"
_IMAGE_PATTERN = "[A-Za-z0-9][A-Za-z0-9._:/@-]{0,400}"


@dataclass(frozen=True)
class Catalogue:
    """The unvalidated entries of the catalogue at `source`."""

    source: str
    models: Mapping[str, Any]
    """An entry is validated only when it is needed, so that an invalid one does not hide the others."""


@dataclass(frozen=True)
class CatalogueEntry:
    """A validated entry: the image and settings for one model on one device."""

    model_id: str
    """The id as the catalogue spells it."""
    device: CatalogueDevice
    implementation: str
    image: str
    weights_repo: str
    revision: str | None
    mesh: str
    max_model_len: int | None
    max_num_seqs: int | None
    tool_parser: str | None
    reasoning_parser: str | None
    min_driver_version: str | None
    alternatives: tuple[CatalogueEntry, ...] = ()
    """The other entries that can be profiles of the same manifest."""

    def make_template(self, image: ImageSettings) -> Template:
        """Return a template with one profile for this entry, and one for each of `alternatives`."""
        profiles: dict[str, dict[str, Any]] = {}
        for entry in (self, *self.alternatives):
            name = entry.device.name
            if name in profiles:
                name = f"{name}-{entry.implementation}"[:64]
            profiles.setdefault(name, {"name": name, **entry._make_profile_settings(image)})
        template = make_image_template(self.device.arch, self.model_id, image)
        return replace(
            template,
            container={
                **template.container,
                "serve_profiles": list(profiles.values()),
                "default_profile": self.device.name,
            },
            extensions={"driver": {"min": self.min_driver_version}} if self.min_driver_version else {},
        )

    def _make_profile_settings(self, image: ImageSettings) -> dict[str, Any]:
        return {
            "hardware": self.device.hardware,
            "mesh_device": self.mesh,
            "max_model_len": self.max_model_len,
            "max_num_seqs": self.max_num_seqs,
            "capabilities": {"tool_parser": self.tool_parser, "reasoning_parser": self.reasoning_parser},
            "args": [["--tt-device", self.device.name], ["--impl", self.implementation]],
            "env": get_single_chip_env(image) if (self.device.arch, self.device.chips) == ("blackhole", 1) else {},
        }


def parse_catalogue(data: bytes, source: str) -> Catalogue:
    """Parse a `release_model_spec.json`. Raises an `Error` that names `source` if it is unsupported."""
    document = parse_json(data, source, _FIX, MAX_MEGABYTES)
    models = get_nested_value(document, "model_specs")
    if not isinstance(models, dict):
        raise UnsupportedModelError(f"{source} is not a catalogue of models, because it has no map `model_specs`", _FIX)
    version = document.get("schema_version", "0.1")
    if not str(version).startswith("0."):
        raise UnsupportedModelError(
            f"{source} has schema {format_value(version)}, but tt-model reads only 0.x", f"Upgrade tt-model. {_FIX}"
        )
    return Catalogue(source, models)


def choose_entry(catalogue: Catalogue, model_id: str, host_info: HostInfo) -> CatalogueEntry | None:
    """Return the largest supported entry of `model_id` that fits the host, or None if no entry fits.

    If entries fit but none is supported, this raises the `Error` of the largest.
    """
    matching_ids = [key for key in catalogue.models if key.lower() == model_id.lower()]
    if not matching_ids:
        return None
    raw_entries = _iter_raw_entries(catalogue, model_id if model_id in matching_ids else matching_ids[0])
    entries = []
    errors = []
    for raw_entry in sorted(raw_entries, key=lambda candidate: candidate.get_rank(host_info), reverse=True):
        try:
            entries.append(raw_entry.parse())
        except Error as error:
            if raw_entry.device.can_run_on(host_info):
                errors.append(error)
    for entry in entries:
        if entry.device.can_run_on(host_info):
            return replace(entry, alternatives=tuple(other for other in entries if _can_share_manifest(entry, other)))
    if errors:
        raise errors[0]
    return None


def _can_share_manifest(chosen: CatalogueEntry, other: CatalogueEntry) -> bool:
    """Return whether both entries fit in one manifest, which has one image, architecture and weights commit."""
    return (
        other is not chosen
        and other.image == chosen.image
        and other.device.arch == chosen.device.arch
        and other.weights_repo == chosen.weights_repo
        and other.revision in (None, chosen.revision)
    )


@dataclass(frozen=True)
class _RawEntry:
    """An entry that has not been validated."""

    source: str
    model_id: str
    device: CatalogueDevice
    engine: str
    fields: object

    def get_rank(self, host_info: HostInfo) -> tuple[int, bool, bool]:
        is_default = get_nested_value(self.fields, "device_model_spec", "default_impl") is True
        return self.device.chips, self.device.matches_card(host_info), is_default

    def parse(self) -> CatalogueEntry:
        self._check_supported()
        weights_repo = get_nested_value(self.fields, "hf_weights_repo") or self.model_id
        for key, repo in (("hf_model_repo", self.model_id), ("hf_weights_repo", weights_repo)):
            if not (isinstance(repo, str) and matches_definition("repo", repo)):
                raise self._make_invalid_field_error(key, repo)
        revision = self._get_vllm_argument("revision")
        if revision is not None and not (isinstance(revision, str) and matches_definition("revision", revision)):
            raise self._make_invalid_field_error("revision", revision)
        return CatalogueEntry(
            model_id=self.model_id,
            device=self.device,
            implementation=self._require_text(_NAME_PATTERN, "impl", "impl_name"),
            image=self._require_text(_IMAGE_PATTERN, "docker_image"),
            weights_repo=weights_repo,
            revision=revision,
            mesh=self._get_mesh(),
            max_model_len=self._get_count("max_model_len", "max_context"),
            max_num_seqs=self._get_count("max_num_seqs", "max_concurrency"),
            tool_parser=self._get_parser("tool_call_parser_name"),
            reasoning_parser=self._get_parser("reasoning_parser_name"),
            min_driver_version=self._get_min_driver_version(),
        )

    def _check_supported(self) -> None:
        prefix = f"Tenstorrent's catalogue has {self.model_id} for {self.device.name}"
        if self.engine.lower() != "vllm":
            raise UnsupportedModelError(
                f"{prefix} as a {self.engine[:40]} server, but tt-model starts only the catalogue's vLLM images",
                "Serve it with Tenstorrent's tt-inference-server, or find a package with `tt-model search`.",
            )
        release = self._require_text(r"[0-9]{1,9}\.[0-9]{1,9}[A-Za-z0-9.+-]{0,40}", "version")
        if tuple(map(int, re.findall("[0-9]+", release)[:2])) < MIN_SUPPORTED_RELEASE:
            raise UnsupportedModelError(
                f"{prefix} only in an image of release {release}, whose launch contract is too old. "
                "tt-model starts the images of release 0.11.0 and later",
                _UNSUPPORTED_IMAGE_FIX,
            )

    def _get_mesh(self) -> str:
        """Return the entry's mesh. The device determines the chip count, so a mesh of another size is ignored."""
        mesh = get_nested_value(self.fields, "env_vars", "MESH_DEVICE")
        if isinstance(mesh, str):
            shape = parse_mesh_shape(mesh)
            if shape and shape[0] * shape[1] == self.device.chips:
                return mesh
        return self.device.mesh

    def _get_count(self, argument: str, fallback_key: str) -> int | None:
        value = self._get_vllm_argument(argument) or get_nested_value(self.fields, "device_model_spec", fallback_key)
        return int(value) if re.fullmatch("[1-9][0-9]{0,11}", str(value)) else None

    def _get_parser(self, key: str) -> str | None:
        return (
            self._require_text(_NAME_PATTERN, "metadata", key)
            if get_nested_value(self.fields, "metadata", key)
            else None
        )

    def _get_min_driver_version(self) -> str | None:
        driver = get_nested_value(self.fields, "system_requirements", "kmd")
        bound = re.match(r">= ?([0-9.]+)", str(get_nested_value(driver, "specifier")))
        if bound and matches_definition("version", bound[1]) and get_nested_value(driver, "mode") == "STRICT":
            return bound[1]
        return None

    def _get_vllm_argument(self, name: str) -> Any:
        arguments = get_nested_value(self.fields, "device_model_spec", "vllm_args")
        return get_nested_value(arguments, name) or get_nested_value(arguments, name.replace("_", "-"))

    def _require_text(self, pattern: str, *path: str) -> str:
        value = get_nested_value(self.fields, *path)
        if not (isinstance(value, str) and re.fullmatch(pattern, value)):
            raise self._make_invalid_field_error(".".join(path), value)
        return value

    def _make_invalid_field_error(self, key: str, value: object) -> Error:
        entry = f"the entry of {self.model_id} for {self.device.name}"
        return UnsupportedModelError(f"{self.source}: {entry} has an invalid `{key}`: {format_value(value)}", _FIX)


def _iter_raw_entries(catalogue: Catalogue, model_id: str) -> Iterator[_RawEntry]:
    def require_map(value: object) -> Mapping[str, Any]:
        if not isinstance(value, dict):
            raise UnsupportedModelError(
                f"{catalogue.source}: the entries of {model_id} must be maps, not {format_value(value)}", _FIX
            )
        return value

    for key, engines in require_map(catalogue.models[model_id]).items():
        device = DEVICES.get(key.lower())
        if device:
            for engine, implementations in require_map(engines).items():
                for fields in require_map(implementations).values():
                    yield _RawEntry(catalogue.source, model_id, device, engine, fields)
