"""Exports the models of a stack as Kubernetes objects."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ttmodel.errors import Error, ExportError
from ttmodel.events import Event, MessageEvent, Reporter
from ttmodel.export.formats.cluster import ClusterOptions, get_stack_resource_name
from ttmodel.export.formats.kubernetes import render_all_objects
from ttmodel.export.inputs import add_secret_placeholders, uses_key_variable
from ttmodel.export.pod_image import PodImageResolver, create_no_registry_error
from ttmodel.launch import labels
from ttmodel.launch.overrides import check_guards, check_remote_code
from ttmodel.launch.spec import ServerSpec
from ttmodel.manifest.kinds import API_KEY_VARIABLE, KINDS
from ttmodel.manifest.reference import Reference
from ttmodel.servers.specs import get_overrides
from ttmodel.stacks.spec.lockfile import LOCK_FILE
from ttmodel.stacks.stack_file import StackFile, read_stack_file
from ttmodel.stacks.versions import StackVersionResolver, create_lock_entry
from ttmodel.utils.formatting import format_list
lazy from ttmodel.export.pod_planner import Deployment, PodPlanner
lazy from ttmodel.manifest.model import Manifest
lazy from ttmodel.packages.candidates import ResolvedPackage
lazy from ttmodel.packages.resolver import Resolver
lazy from ttmodel.settings import Settings
lazy from ttmodel.stacks.spec.reader import ModelSpec
lazy from ttmodel.storage import LocalStorage


class StackKubernetesExporter:
    """Renders a Deployment for every model of a stack, at its locked version. It changes nothing."""

    def __init__(
        self,
        *,
        version_resolver: StackVersionResolver,
        resolver: Resolver,
        image_resolver: PodImageResolver,
        planner: PodPlanner,
        storage: LocalStorage,
        settings: Settings,
        reporter: Reporter,
    ) -> None:
        self._version_resolver = version_resolver
        self._resolver = resolver
        self._image_resolver = image_resolver
        self._planner = planner
        self._storage = storage
        self._settings = settings
        self._reporter = reporter

    def export(self, path: Path, cluster: ClusterOptions) -> str:
        """Return the YAML for the stack file at `path`. `cluster` applies to every model."""
        cluster.validate()
        stack_file = read_stack_file(path)
        lock_entries = stack_file.read_lock()
        packages: dict[str, ResolvedPackage] = {}
        deployments = []
        for model in stack_file.stack.models.values():
            lock_key = model.lock_key
            with self._add_model_prefix(model):
                if lock_key not in packages:
                    lock_entry = lock_entries.get(lock_key)
                    packages[lock_key] = self._version_resolver.resolve(stack_file, model, lock_entry, update=False)
                with self._reporter.scope(packages[lock_key].version.id):
                    deployments.append(self._plan_model(stack_file, model, packages[lock_key], cluster))
        unlocked_keys = [
            key for key in packages if key not in lock_entries and create_lock_entry(packages[key].version)
        ]
        if unlocked_keys:
            self._reporter.info(f"{LOCK_FILE} does not have {format_list(unlocked_keys)}, so a later export may differ")
        self._warn_of_open_pods(stack_file, deployments)
        return render_all_objects(deployments)

    def _plan_model(
        self, stack_file: StackFile, model: ModelSpec, package: ResolvedPackage, cluster: ClusterOptions
    ) -> Deployment:
        spec = self._create_checked_spec(stack_file, model, package.version.manifest)
        package = self._resolver.resolve_launch_metadata(package)
        image = self._image_resolver.find_package_image(package)
        if image is None:
            copy_command = self._format_copy_command(stack_file, model, package)
            next_step = "set the model's `package` to oci://HOST/REPO:TAG"
            raise create_no_registry_error(package.version.id, copy_command, next_step)
        stack_name = stack_file.stack.name
        model_cluster = replace(
            cluster,
            name=get_stack_resource_name(stack_name, model.name),
            replicas=model.replicas,
            annotations={labels.STACK: stack_name, labels.MODEL: model.name},
        )
        return self._planner.plan(package, spec, model_cluster, image)

    def _create_checked_spec(self, stack_file: StackFile, model: ModelSpec, manifest: Manifest) -> ServerSpec:
        env = dict(model.env)
        if KINDS[manifest.kind].key_variable and uses_key_variable(stack_file, self._settings, self._storage):
            env.setdefault(API_KEY_VARIABLE, None)
        # `force` skips the two checks whose errors suggest --force, which a stack lacks. They follow with other fixes.
        spec = add_secret_placeholders(ServerSpec(model.profile, args=model.args, env=env, force=True))
        self._planner.check(manifest, spec)
        try:
            check_guards(manifest.extensions.guards, get_overrides(spec, self._settings))
        except Error as error:
            raise ExportError(error.cause, "Remove it from the stack file.") from None
        fix = "If you trust its authors, add --trust-remote-code to the model's `args`."
        check_remote_code(manifest, model.args, fix)
        return spec

    def _format_copy_command(self, stack_file: StackFile, model: ModelSpec, package: ResolvedPackage) -> str:
        """Return the command that copies `package` to a registry.

        `push` sends a staged directory or the current version, so any other version has to be pulled first.
        """
        version = package.version
        target_text = stack_file.get_target(model).text
        if stack_file.is_path(model.package):
            return f"tt-model push {shlex.quote(target_text)} --repo oci://HOST/REPO:TAG"
        push_command = f"tt-model push {version.id} --repo oci://HOST/REPO:TAG"
        installed = self._storage.index.get_if_valid(version.id)
        if installed and installed.current == package.installed_version:
            return push_command
        if model.lock_key in stack_file.read_lock():
            target_text = str(Reference(version.id, version.revision))
        return f"tt-model pull {target_text} && {push_command}"

    def _warn_of_open_pods(self, stack_file: StackFile, deployments: Sequence[Deployment]) -> None:
        if all(deployment.workload.has_key for deployment in deployments):
            return
        if uses_key_variable(stack_file, self._settings, self._storage):
            self._reporter.warn("Some pods cannot check the stack's API key, so the whole cluster can use them")
        if stack_file.stack.api_keys:
            self._reporter.warn(
                "The pods do not use `api_keys`, so the whole cluster can use them. "
                "Check keys in the cluster's router, or export with TT_MODEL_API_KEY set"
            )

    @contextmanager
    def _add_model_prefix(self, model: ModelSpec) -> Iterator[None]:
        """Name `model` in the messages and errors of the block, because several models may share a package."""

        def add_prefix(event: Event) -> Event:
            if isinstance(event, MessageEvent):
                return replace(event, text=f"{model.name}: {event.text}")
            return event

        try:
            with self._reporter.intercept(add_prefix):
                yield
        except Error as error:
            cause = f"The model `{model.name}` cannot be exported. {error.cause}"
            raise ExportError(cause, error.fix, error.evidence) from None
