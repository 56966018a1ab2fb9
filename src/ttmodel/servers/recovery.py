"""Plans how a stopped server is started again with the settings that it had."""

from contextlib import ExitStack

from ttmodel.engine.servers import ServerInstance, ServerRepository
from ttmodel.host.inspector import HostInspector
from ttmodel.packages.policy import TrustPolicy
from ttmodel.packages.resolver import Resolver
from ttmodel.servers.preparation import ServerPreparer
from ttmodel.servers.records import find_compile_cache
from ttmodel.servers.start_request import StartRequest
from ttmodel.servers.versions import ServerVersions, get_spec_for_manifest
from ttmodel.storage import LocalStorage
from ttmodel.store.caches import get_compile_cache


class RecoveryPlanner:
    """Decides whether a stopped container can be started as it is, and otherwise describes its replacement."""

    def __init__(
        self,
        *,
        repository: ServerRepository,
        versions: ServerVersions,
        trust_policy: TrustPolicy,
        resolver: Resolver,
        preparer: ServerPreparer,
        host: HostInspector,
        storage: LocalStorage,
    ) -> None:
        self._repository = repository
        self._versions = versions
        self._trust_policy = trust_policy
        self._resolver = resolver
        self._preparer = preparer
        self._host = host
        self._storage = storage

    def can_reuse_container(self, server: ServerInstance) -> bool:
        """Return whether the stopped container of `server` may run again. Raises if the trust policy rejects it."""
        if not server.container.started:
            return False
        cache = find_compile_cache(self._storage.layout, server)
        if cache and cache.is_unverified:
            return False  # It has failed from a published cache, which the preparation of a new container drops.
        if (
            cache
            and cache.metadata.get("declined")
            and not cache.is_warm
            and self._repository.is_mounted(cache.directory)
        ):
            return False  # Another replica has dropped that cache and is filling it. A new container waits for that.
        if not self._trust_policy.get_rules(server.package_id):
            return True
        # A container from before a policy has directories that other packages may have written.
        version = self._resolver.resolve_installed(self._versions.get_version(server)).version
        return cache == get_compile_cache(self._storage.layout, version, version.manifest.get_profile(server.profile))

    def create_request(self, server: ServerInstance, leases: ExitStack) -> StartRequest:
        """Return the request for a new container with the version and settings of `server`, whose files it fetches."""
        version = self._versions.get_version(server)
        spec = get_spec_for_manifest(server, version.manifest, self._host.info)
        profile = version.manifest.get_profile(spec.profile)
        package = self._preparer.fetch_again(version, spec, leases)
        return StartRequest(package.version, package.image_id, profile, spec)
