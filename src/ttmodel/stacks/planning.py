"""Plans an `up`: what each model runs, the steps that get there, and whether the host can run them."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from ttmodel.host import ports
from ttmodel.servers.manager import ServerManager
from ttmodel.stacks.access import AccessManager
from ttmodel.stacks.desired_state import DesiredModel, DesiredStateBuilder
from ttmodel.stacks.host_checks import StackHostChecker
from ttmodel.stacks.lock_updates import check_lock_is_writable
from ttmodel.stacks.observed_state import STARTING_ACTIONS, ObservationScope, ObservedState, StackObserver
from ttmodel.stacks.options import UpOptions
from ttmodel.stacks.preflight import StackPreflight
from ttmodel.stacks.results import ModelSummary, StepSummary, UpResult
from ttmodel.stacks.spec.lockfile import LockEntry
from ttmodel.stacks.spec.planner import PlanStep
from ttmodel.stacks.stack_file import StackFile
from ttmodel.stacks.starters import StarterInstaller
from ttmodel.store.stacks import KeyDigest, StackState, StackStateStore


@dataclass(frozen=True)
class StackInputs:
    """What an `up` has read about its stack before it resolves any package."""

    stack_file: StackFile
    store: StackStateStore
    previous_state: StackState | None
    key_digest: KeyDigest | None
    lock_entries: Mapping[str, LockEntry]

    @property
    def requires_key(self) -> bool:
        """Whether clients must send a key once this `up` has succeeded."""
        return bool(self.stack_file.keys_path or self.key_digest)

    @property
    def requires_replica_keys(self) -> bool:
        """Whether replicas need keys. The previous keys count too, because they stay in force if this `up` fails."""
        return self.requires_key or bool(self.previous_state and self.previous_state.requires_key)

    def create_scope(self, models: Sequence[DesiredModel]) -> ObservationScope:
        """Return the scope for planning `models` against all the replicas of this stack."""
        records = self.previous_state.members if self.previous_state else None
        return ObservationScope(self.store, models, records)

    def create_state(self, plan: StackPlan, liveness_token: str) -> StackState:
        """Return the state that `plan` aims at, with the initial roles of the existing replicas."""
        stack = self.stack_file.stack
        keys_path = self.stack_file.keys_path
        return StackState(
            file=str(self.stack_file.path),
            address=stack.address,
            port=stack.port,
            keys=str(keys_path) if keys_path else None,
            unhealthy_after=stack.unhealthy_after,
            models={model.name: model.replica_count for model in plan.models},
            members=plan.observed.records,
            command=liveness_token,
            key_digest=self.key_digest,
        )


@dataclass(frozen=True)
class StackPlan:
    """The steps of one `up`, which are known to fit on the host."""

    inputs: StackInputs
    models: Sequence[DesiredModel]
    observed: ObservedState
    models_to_fetch: Sequence[DesiredModel]
    bytes_to_fetch: int
    reservation_ids: frozenset[str] = frozenset()
    """The containers that reserve the devices of the steps."""

    def to_result(self) -> UpResult:
        """Return the summary that `up` reports."""
        stack = self.inputs.stack_file.stack
        models = [
            ModelSummary(model.name, model.version.id, model.version.revision, model.profile.name, model.replica_count)
            for model in self.models
        ]
        return UpResult(
            name=stack.name,
            endpoint=ports.get_base_url(stack.address, stack.port),
            models=models,
            steps=[self._summarize_step(step) for step in self.observed.steps],
            bytes_to_fetch=self.bytes_to_fetch,
            requires_key=self.inputs.requires_key,
        )

    def _summarize_step(self, step: PlanStep) -> StepSummary:
        nodes = step.nodes
        replica_name = None
        if step.old:
            nodes = nodes or step.old.nodes
            replica_name = self.observed.replicas[step.old.container].instance_name
        return StepSummary(step.action, step.model, replica_name, tuple(node.id for node in nodes), step.in_place)


class StackPlanner:
    """Creates the plan of an `up`. It downloads no package's files and stops no server."""

    def __init__(
        self,
        *,
        preflight: StackPreflight,
        access: AccessManager,
        desired_state: DesiredStateBuilder,
        observer: StackObserver,
        host_checker: StackHostChecker,
        starters: StarterInstaller,
        manager: ServerManager,
    ) -> None:
        self._preflight = preflight
        self._access = access
        self._desired_state = desired_state
        self._observer = observer
        self._host_checker = host_checker
        self._starters = starters
        self._manager = manager

    def plan(self, stack_file: StackFile, options: UpOptions) -> StackPlan:
        """Return the plan for a dry run, without changing or reserving anything."""
        inputs = self._read_inputs(stack_file, options)
        models = self._build_models(inputs, options)
        return self._check_plan(inputs, models, self._observer.observe(inputs.create_scope(models)))

    def plan_and_reserve(self, stack_file: StackFile, options: UpOptions, exit_stack: ExitStack) -> StackPlan:
        """Return a plan whose devices are reserved until `exit_stack` closes. Missing starters are built first."""
        inputs = self._read_inputs(stack_file, options)
        self._manager.remove_abandoned_containers()
        self._install_starters(inputs, options)
        models = self._build_models(inputs, options)
        check_lock_is_writable(stack_file, models, inputs.lock_entries)
        observed, reservation_ids = self._observer.observe_and_reserve(inputs.create_scope(models), exit_stack)
        return replace(self._check_plan(inputs, models, observed), reservation_ids=reservation_ids)

    def _read_inputs(self, stack_file: StackFile, options: UpOptions) -> StackInputs:
        store, previous_state = self._preflight.check(stack_file)
        key_digest = self._access.choose_key_digest(stack_file, previous_state, require_key=options.require_key)
        return StackInputs(stack_file, store, previous_state, key_digest, stack_file.read_lock())

    def _build_models(self, inputs: StackInputs, options: UpOptions) -> list[DesiredModel]:
        models = self._desired_state.build_models(
            inputs.stack_file, inputs.store, inputs.lock_entries, update=options.update
        )
        if inputs.requires_replica_keys:
            return self._desired_state.require_replica_keys(models)
        return models

    def _install_starters(self, inputs: StackInputs, options: UpOptions) -> None:
        """A starter can be planned only once it is built, so the other models are checked before the build."""
        stack = inputs.stack_file.stack
        starter_ids = self._starters.find_missing(inputs.stack_file)
        other_models = {name: model for name, model in stack.models.items() if name not in starter_ids}
        if starter_ids and other_models:
            partial_file = replace(inputs.stack_file, stack=replace(stack, models=other_models))
            models = self._desired_state.build_models(
                partial_file, inputs.store, inputs.lock_entries, update=options.update
            )
            self._check_plan(inputs, models, self._observer.observe(inputs.create_scope(models)))
        self._starters.install(starter_ids.values())

    def _check_plan(self, inputs: StackInputs, models: Sequence[DesiredModel], observed: ObservedState) -> StackPlan:
        starting_names = {step.model for step in observed.steps if step.action in STARTING_ACTIONS}
        models_to_fetch = [
            model
            for model in models
            if model.name in starting_names or model.version != model.package.installed_version
        ]
        bytes_to_fetch = self._host_checker.check(models, models_to_fetch)
        return StackPlan(inputs, models, observed, models_to_fetch, bytes_to_fetch)
