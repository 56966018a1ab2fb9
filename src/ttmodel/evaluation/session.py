"""Finds or starts the server that `bench` and `qualify` evaluate."""

from dataclasses import dataclass

from ttmodel.engine import images
from ttmodel.engine.servers import ServerInstance
from ttmodel.errors import Error, InferenceError, ServerStateError, suppress_and_log
from ttmodel.evaluation.measurement.examples import EXAMPLES_FIX
from ttmodel.launch.spec import ServerSpec
from ttmodel.manifest.measurements import get_examples_to_measure
from ttmodel.manifest.version import PackageVersion
from ttmodel.packages.targets import NameTarget, Target
lazy from ttmodel.engine.client import ContainerEngine
lazy from ttmodel.engine.servers import ServerRepository
lazy from ttmodel.inference.client import InferenceClient
lazy from ttmodel.manifest.examples import Example
lazy from ttmodel.manifest.profiles import Profile
lazy from ttmodel.packages.lookup import PackageLookup
lazy from ttmodel.servers.hints import HintFormatter
lazy from ttmodel.servers.manager import ServerManager
lazy from ttmodel.servers.operations import ServerOperations
lazy from ttmodel.servers.selection import ServerSelector
lazy from ttmodel.servers.stopper import StopResult


@dataclass(frozen=True)
class ServerUnderTest:
    """A server, and the installed version that it runs."""

    instance: ServerInstance
    version: PackageVersion

    @property
    def profile(self) -> Profile:
        """The profile that the server runs."""
        return self.version.manifest.get_profile(self.instance.profile)

    @property
    def examples(self) -> tuple[Example, ...]:
        """The requests to evaluate it with. There are none if it is evaluated with tt-model's prompts."""
        return get_examples_to_measure(self.version.manifest)


class EvaluationSession:
    """The server of one evaluation. It is started unless it is running, and stopped only if it was started here."""

    def __init__(
        self,
        *,
        operations: ServerOperations,
        manager: ServerManager,
        selector: ServerSelector,
        repository: ServerRepository,
        hints: HintFormatter,
        lookup: PackageLookup,
        engine: ContainerEngine,
    ) -> None:
        self._operations = operations
        self._manager = manager
        self._selector = selector
        self._repository = repository
        self._hints = hints
        self._lookup = lookup
        self._engine = engine
        self._started_instance: ServerInstance | None = None

    @property
    def started_container_id(self) -> str | None:
        """The id of the container that this session has started, even after its removal."""
        return self._started_instance.id if self._started_instance else None

    def acquire_server(
        self, target: Target | None, profile: str | None, name: str | None, *, command: str
    ) -> ServerUnderTest:
        """Return the ready server of `target`, and start it if necessary. Hints name the command `command`."""
        running_instances = self._list_running_instances(target, profile, name)
        if running_instances:
            selected = self._hints.require_single_server(running_instances, command)
            target = target or NameTarget.from_id(selected.package_id)
            profile = selected.profile
            name = selected.instance_name
        # A failed startup returns nothing, and its container is still needed, for the evidence and for the cleanup.
        result = self._operations.serve(target, ServerSpec(profile=profile, name=name), on_start=self._record_start)
        instance = self._repository.find(result.server.id)
        if instance is None:
            raise ServerStateError(
                f"The server of {result.server.package_id} was removed in the meantime", "Run the command again."
            )
        server = self._describe_instance(instance)
        self._check_image(server)
        return server

    def get_started_server(self) -> ServerUnderTest | None:
        """Return the server that this session has started, even if its startup has failed."""
        return self._describe_instance(self._started_instance) if self._started_instance else None

    def is_started_server_active(self) -> bool:
        """Return whether this session has started a server that is still running."""
        instance = self._inspect_started_instance()
        return instance is not None and instance.is_active

    def stop_started_server(self) -> StopResult | None:
        """Stop and remove the server that this session has started, if there is one.

        One that replaced an exited server with an API key is not removed, because only its container has that key.
        """
        instance = self._inspect_started_instance()
        if instance is None:
            return None
        has_inherited_key = instance.replaced_id is not None and bool(instance.access_secrets)
        return self._manager.stop(instance, remove=not has_inherited_key)

    def _record_start(self, instance: ServerInstance) -> None:
        self._started_instance = instance

    def _inspect_started_instance(self) -> ServerInstance | None:
        return self._repository.find(self._started_instance.id) if self._started_instance else None

    def _describe_instance(self, instance: ServerInstance) -> ServerUnderTest:
        return ServerUnderTest(instance, self._lookup.get_installed(NameTarget.from_id(instance.package_id)).current)

    def _list_running_instances(
        self, target: Target | None, profile: str | None, name: str | None
    ) -> list[ServerInstance]:
        # With a target, `serve` pulls it if it is not installed, and reports any other problem with it.
        suppressed_errors = () if target is None else (Error,)
        with suppress_and_log(*suppressed_errors):
            return [instance for instance in self._selector.select(target, profile, name) if instance.is_active]
        return []

    def _check_image(self, server: ServerUnderTest) -> None:
        """Raise unless the server runs the image of the installed version, which the result will name."""
        image_id = images.find_image_id(self._engine, server.version.tag, server.version.engine_ids) or ""
        if image_id.rpartition(":")[2] != server.instance.container.image.rpartition(":")[2]:
            raise ServerStateError(
                f"The server of {server.instance.package_id} does not run the image of the installed version",
                f"Stop it with `{self._hints.format_stop_command(server.instance)}`, and run the command again.",
            )


def detect_model(
    client: InferenceClient, requested_model: str | None, profile: Profile | None
) -> tuple[str, int | None]:
    """Return the model's name and its context length. The length that the server reports overrides the profile's."""
    context_lengths = client.list_models()
    model = requested_model or next(iter(context_lengths), None)
    if not model:
        raise InferenceError(
            f"The server at {client.base_url} lists no model under /v1/models",
            f"If this server has the OpenAI API, specify the model with --model. {EXAMPLES_FIX}",
        )
    declared_length = None
    if profile and profile.max_model_len and profile.max_model_len > 0:
        declared_length = profile.max_model_len
    return model, context_lengths.get(model) or declared_length
