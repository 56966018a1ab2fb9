"""Decides where the pods of an export download a version's files, and where they keep them on their volume."""

import re
from dataclasses import replace
from pathlib import Path

from ttmodel.errors import Error
from ttmodel.export.formats import kubernetes
from ttmodel.export.formats.pod_plan import PodContents
from ttmodel.manifest.kinds import KEY_VARIABLES
from ttmodel.manifest.model import is_commit
from ttmodel.manifest.reference import REGISTRY_SCHEME, Reference
from ttmodel.packages.candidates import get_image_origin
from ttmodel.packages.timeouts import call_with_timeout
from ttmodel.packages.weights_metadata import exclude_package_files
from ttmodel.store.cache_files import CONTAINER_DIRECTORIES
from ttmodel.store.caches import CompileCache
from ttmodel.store.persistent_data import PersistentData
lazy from ttmodel.compile_cache.candidates import PublishedCacheFinder
lazy from ttmodel.events import Reporter
lazy from ttmodel.export.pod_image import PodImage
lazy from ttmodel.launch.overrides import Overrides
lazy from ttmodel.launch.workload import Workload
lazy from ttmodel.manifest.profiles import Profile
lazy from ttmodel.manifest.published_cache import PublishedCache
lazy from ttmodel.manifest.version import PackageVersion
lazy from ttmodel.remotes.access import RemoteAccess
lazy from ttmodel.remotes.repository import Repository
lazy from ttmodel.settings import Settings

CACHES_DIRECTORY = "caches"
PERSISTENT_DATA_DIRECTORY = "data"
CACHE_LOOKUP_TIMEOUT_SECONDS = 15


class PodContentsBuilder:
    """Lists the weights, side files and compile caches of a server's pods."""

    def __init__(
        self, *, cache_finder: PublishedCacheFinder, remotes: RemoteAccess, settings: Settings, reporter: Reporter
    ) -> None:
        self._cache_finder = cache_finder
        self._remotes = remotes
        self._settings = settings
        self._reporter = reporter

    def build(self, version: PackageVersion, workload: Workload, image: PodImage, overrides: Overrides) -> PodContents:
        """Return the downloads and the volume layout of the pods that run `workload` in `image`."""
        contents = self._list_downloads(version, image, overrides)
        has_helper = kubernetes.needs_python(workload, contents)
        if has_helper and image.is_verified:
            published_caches = self._list_published_caches(version, workload.profile)
            if published_caches:
                blobs_url = self._get_blobs_url(Reference(version.id))
                contents = replace(contents, published_caches=published_caches, package_blobs=blobs_url)

        cache_name, *previous_names = _list_cache_names(version, workload.profile, image, has_helper=has_helper)
        cache = CompileCache(Path(CACHES_DIRECTORY, cache_name))
        data_mounts = PersistentData.from_package(Path(PERSISTENT_DATA_DIRECTORY), version.id).get_mounts(version)
        mounts = cache.get_mounts(version) | data_mounts
        return replace(
            contents,
            cache=str(cache.directory),
            cache_directories={mount_point: str(directory) for mount_point, directory in mounts.items()},
            data_directories=tuple(map(str, data_mounts.values())),
            previous_caches=tuple(f"{CACHES_DIRECTORY}/{name}" for name in previous_names),
            link_targets=(*mounts, *CONTAINER_DIRECTORIES),
        )

    def _list_downloads(self, version: PackageVersion, image: PodImage, overrides: Overrides) -> PodContents:
        """Return the contents without the compile cache and the volume layout."""
        fetch_env = {}
        hub_endpoint = re.sub("(?<=://)[^/]*@", "", self._settings.get("HF_ENDPOINT") or "")  # Without credentials.
        if hub_endpoint:
            fetch_env["HF_ENDPOINT"] = hub_endpoint
        declared_weights = zip(version.manifest.all_weights, version.weights, strict=True)
        inferred_weights = [(ref, pin) for ref, pin in version.pins_by_ref.items() if pin in version.inferred_listings]
        return PodContents(
            image=str(image.reference).removeprefix(REGISTRY_SCHEME),
            weights=tuple((exclude_package_files(version, ref), pin) for ref, pin in declared_weights),
            optional_weights=tuple((exclude_package_files(version, ref), pin) for ref, pin in inferred_weights),
            package_blobs=self._get_blobs_url(Reference(version.id)) if version.packed_weights else "",
            packed_weights=version.packed_weights,
            policy_enforced=version.policy_enforced,
            cache="",
            cache_directories={},
            blob_url_prefixes=self._list_side_file_prefixes(version, image.reference),
            fetch_env={**fetch_env, **overrides.env},
            fetch_secrets=tuple(name for name in overrides.secrets if name not in KEY_VARIABLES),
        )

    def _list_published_caches(self, version: PackageVersion, profile: Profile) -> tuple[PublishedCache, ...]:
        """Return the caches in the package's registry that the policy allows, the best first.

        All are listed, because only a pod knows its hardware.
        """
        if version.manifest_path or not Reference(version.id).is_registry:
            return ()
        try:
            candidates = call_with_timeout(
                self._remotes,
                version.id,
                lambda remotes: self._cache_finder.copy_with_remotes(remotes).list_candidates(version),
                CACHE_LOOKUP_TIMEOUT_SECONDS,
            )
        except Error as error:
            self._reporter.warn(f"{error.cause}, so the pods get no published compile cache")
            return ()
        key = version.get_cache_key(profile)
        matches = [candidate for candidate in candidates if candidate.cache.key == key]
        allowed_caches = [candidate.cache for candidate in matches if candidate.signers is not None]
        if matches and not allowed_caches:
            self._reporter.warn("The pods skip the published compile cache: no trusted key has signed it")
        return tuple(sorted(allowed_caches, key=lambda cache: (profile.name not in cache.profiles, not cache.tensors)))

    def _list_side_file_prefixes(self, version: PackageVersion, image_reference: Reference) -> tuple[str, ...]:
        """Return the URL prefixes under which a pod requests a side file by its hash, in order."""
        if not version.side_files:
            return ()
        registry_prefix = f"{self._get_blobs_url(image_reference)}sha256:"
        origin = get_image_origin(version)
        if is_commit(origin.revision):
            return registry_prefix, f"/{origin.name}/resolve/{origin.revision}/image/blobs/sha256/"
        if not origin.is_registry:
            self._reporter.info(
                f"The pods fetch the package's side files from {image_reference.repository}, "
                "where `tt-model push --repo oci://…` puts them and `docker push` does not"
            )
        return (registry_prefix,)

    def _get_blobs_url(self, reference: Reference) -> str:
        return f"{Repository(self._remotes.http, reference.repository).api_url}/blobs/"


def _list_cache_names(version: PackageVersion, profile: Profile, image: PodImage, *, has_helper: bool) -> list[str]:
    """Return the name of the cache's directory, followed by the names that previous exports may have used.

    The first release named it after the image's digest in the registry. That name stays if the image may differ from
    the package's, or if the pod has no helper that could migrate the directory.
    """
    key = version.get_cache_key(profile)
    names = [replace(key, image=str(image.reference.revision)).name]
    is_image_known = image.is_verified and (version.image or version.plain)
    if is_image_known and (has_helper or version.policy_enforced):
        names.insert(0, key.name)
    return list(dict.fromkeys([version.get_directory_name(names[0]), *names]))
