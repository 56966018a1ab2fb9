"""Derives what each model of a stack should run from the stack file. This changes nothing."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from ttmodel.engine.servers import ServerInstance
from ttmodel.errors import Error, InvalidFileError, UsageError
from ttmodel.events import Reporter
from ttmodel.host.inspector import HostInspector
from ttmodel.launch.scheduling import choose_profile
from ttmodel.launch.spec import ServerSpec, StackMembership
from ttmodel.manifest.kinds import KINDS
from ttmodel.manifest.profiles import Profile
from ttmodel.manifest.version import PackageVersion
from ttmodel.packages.candidates import ResolvedPackage
from ttmodel.packages.resolver import Resolver
from ttmodel.packages.runtime_selection import RuntimeSelector
from ttmodel.servers.specs import check_spec, check_spec_against_manifest, get_overrides
from ttmodel.settings import Settings
from ttmodel.stacks.replica_keys import get_spec_without_generated_key, needs_generated_key
from ttmodel.stacks.spec.lockfile import LockEntry
from ttmodel.stacks.spec.planner import ModelRequirement
from ttmodel.stacks.spec.reader import ModelSpec
from ttmodel.stacks.stack_file import StackFile
from ttmodel.stacks.versions import StackVersionResolver
from ttmodel.store.stacks import StackStateStore


@dataclass(frozen=True)
class DesiredModel:
    """The package, profile and settings that the replicas of one model should run."""

    name: str
    replica_count: int
    package: ResolvedPackage
    profile: Profile
    spec: ServerSpec
    generates_key: bool = False
    """Whether each new replica gets a generated key."""
    requires_key: bool = False
    """Whether a replica without a key is outdated."""

    @property
    def version(self) -> PackageVersion:
        """The version of `package`."""
        return self.package.version

    @property
    def requirement(self) -> ModelRequirement:
        """The chips that the replicas need."""
        return ModelRequirement(self.name, self.version.manifest.arch, self.profile.chips, self.replica_count)

    def matches_replica(self, replica: ServerInstance, settings: Settings) -> bool:
        """Return whether `replica` is up to date. A new model card or new results do not make it outdated."""
        if replica.package_id.lower() != self.version.id.lower() or replica.profile != self.profile.name:
            return False
        if not replica.runs_version(self.version):
            return False
        if self.requires_key and not replica.has_private_key:
            return False
        return get_overrides(get_spec_without_generated_key(replica), settings) == get_overrides(self.spec, settings)


class DesiredStateBuilder:
    """Resolves and validates the models of a stack file."""

    def __init__(
        self,
        *,
        version_resolver: StackVersionResolver,
        resolver: Resolver,
        runtime_selector: RuntimeSelector,
        host: HostInspector,
        settings: Settings,
        reporter: Reporter,
    ) -> None:
        self._version_resolver = version_resolver
        self._resolver = resolver
        self._runtime_selector = runtime_selector
        self._host = host
        self._settings = settings
        self._reporter = reporter

    def build_models(
        self, stack_file: StackFile, store: StackStateStore, lock_entries: Mapping[str, LockEntry], *, update: bool
    ) -> list[DesiredModel]:
        """Return the models of `stack_file`.

        The models of one package share one `ResolvedPackage`, even if a new version is published in the meantime.
        """
        packages: dict[str, ResolvedPackage] = {}
        desired_models = []
        for model in stack_file.stack.models.values():
            with annotate_model_errors(model.name):
                if model.lock_key not in packages:
                    lock_entry = lock_entries.get(model.lock_key)
                    package = self._version_resolver.resolve(stack_file, model, lock_entry, update=update)
                    with self._reporter.scope(package.version.id):
                        packages[model.lock_key] = self._resolver.resolve_launch_metadata(package)
                desired_models.append(self._build_model(model, packages[model.lock_key], store))
        return desired_models

    def require_replica_keys(self, models: Sequence[DesiredModel]) -> list[DesiredModel]:
        """Return `models` for a stack that requires a key. Warns about each model whose kind cannot check a key."""
        keyed_models = []
        for model in models:
            with annotate_model_errors(model.name):
                is_key_needed = self._needs_generated_key(model)
            keyed_models.append(replace(model, generates_key=is_key_needed, requires_key=is_key_needed))
        return keyed_models

    def _build_model(self, model: ModelSpec, package: ResolvedPackage, store: StackStateStore) -> DesiredModel:
        manifest = package.version.manifest
        self._runtime_selector.check_cpu_fallback(package.version, model.profile, model.image)
        profile, _ = choose_profile(manifest, self._host.info, model.profile)
        for name, value in model.env.items():
            if value is None and name not in self._settings.environ:
                cause = f"`env` takes {name} from your environment, where it is not set"
                raise InvalidFileError(cause, "Export it, or give it a value.")
        membership = StackMembership(store.name, str(store.path), model.name)
        spec = ServerSpec(profile=profile.name, args=model.args, env=model.env, stack=membership)
        check_spec(spec, self._settings)
        check_spec_against_manifest(spec, manifest, self._settings)
        return DesiredModel(model.name, model.replicas, package, profile, spec)

    def _needs_generated_key(self, model: DesiredModel) -> bool:
        kind_name = model.version.manifest.kind
        key_variable = KINDS[kind_name].key_variable
        if key_variable:
            return needs_generated_key(key_variable, get_overrides(model.spec, self._settings))
        self._reporter.warn(
            f"The replicas of {model.name} cannot be closed, because a server of the kind {kind_name} does not "
            "check an API key. Every user of this machine can reach their loopback ports"
        )
        return False


@contextmanager
def annotate_model_errors(model_name: str) -> Iterator[None]:
    """Prefix the cause of each error in the block with `model_name`.

    An error keeps its class, except `UsageError`: the invalid value comes from the stack file, not from an option.
    """
    try:
        yield
    except UsageError as error:
        raise InvalidFileError(f"Model {model_name}: {error.cause}", error.fix, error.evidence) from error
    except Error as error:
        error.cause = f"Model {model_name}: {error.cause}"
        raise
