"""After a failed `up`, restores what was serving, so that the unchanged lockfile still describes the stack."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from ttmodel.engine.servers import ServerInstance
from ttmodel.errors import Error, suppress_and_log
from ttmodel.events import Reporter
from ttmodel.launch.spec import ServerSpec
from ttmodel.manifest.profiles import Profile
from ttmodel.manifest.version import PackageVersion
from ttmodel.packages.resolver import Resolver
from ttmodel.servers.versions import ServerVersions
from ttmodel.stacks.desired_state import DesiredModel, annotate_model_errors
from ttmodel.stacks.observed_state import ObservationScope, ObservedState, StackObserver
from ttmodel.stacks.planning import StackInputs
from ttmodel.stacks.replica_keys import get_spec_without_generated_key
from ttmodel.stacks.rollout import Rollout, RolloutExecutor
from ttmodel.stacks.shutdown import StackStopper
from ttmodel.stacks.spec.lockfile import LockEntry
from ttmodel.stacks.state import StackStateWriter
from ttmodel.stacks.versions import create_lock_entry
from ttmodel.storage import LocalStorage
from ttmodel.store.stacks import ReplicaRecord, StackState
from ttmodel.utils.formatting import format_list


@dataclass(frozen=True)
class ModelSnapshot:
    """What the serving replicas of a model ran before a rollout."""

    replica_count: int
    version: PackageVersion
    profile: Profile
    spec: ServerSpec
    has_generated_key: bool


class StackRollback:
    """Reverts the changes of a rollout that has failed."""

    def __init__(
        self,
        *,
        executor: RolloutExecutor,
        observer: StackObserver,
        stopper: StackStopper,
        server_versions: ServerVersions,
        resolver: Resolver,
        storage: LocalStorage,
        reporter: Reporter,
    ) -> None:
        self._executor = executor
        self._observer = observer
        self._stopper = stopper
        self._server_versions = server_versions
        self._resolver = resolver
        self._storage = storage
        self._reporter = reporter

    def capture_snapshots(self, observed: ObservedState, leases: ExitStack) -> dict[str, ModelSnapshot]:
        """Return what each model that will lose a replica runs now, and lease those versions until `leases` closes."""
        snapshots = {}
        replacements = [step for step in observed.steps if step.action == "replace"]
        removals = [step for step in observed.steps if step.action == "remove"]
        for step in (*replacements, *removals):
            serving_record = ReplicaRecord(step.model, "serving")
            if step.model in snapshots or not step.old or observed.records[step.old.container] != serving_record:
                continue
            replica_count = list(observed.records.values()).count(serving_record)
            with suppress_and_log(Error):
                snapshots[step.model] = self._capture_snapshot(observed.replicas[step.old.container], replica_count)
                leases.enter_context(self._storage.index.acquire_lease(snapshots[step.model].version))
        return snapshots

    def restore_state(self, writer: StackStateWriter, previous_state: StackState | None) -> None:
        """Revert the first write of an `up` whose gateway did not start. Failures are suppressed."""
        with suppress_and_log(Error, OSError):
            if previous_state:
                writer.commit_previous(previous_state)
            elif not writer.state.members:
                self._stopper.remove_stack(writer.store)

    def roll_back(self, rollout: Rollout, inputs: StackInputs, snapshots: Mapping[str, ModelSnapshot]) -> Error:
        """Restore the models that `rollout` has left inconsistent, and return the error that `up` ends with.

        The change of a model stays if all its steps have succeeded, unless the lockfile names another version.
        """
        first_error, *other_errors = rollout.errors
        other_causes = dict.fromkeys(error.cause for error in other_errors if error.cause != first_error.cause)
        evidence = [*first_error.evidence, *other_causes]
        models, rollback_errors = self._choose_models(rollout, inputs, snapshots)
        try:
            self._restore_models(rollout, models)
        except Error as error:
            rollback_errors.append(error)
        evidence += [f"The rollback failed too. {error.cause}" for error in rollback_errors]
        with suppress_and_log(Error):
            self._write_final_state(rollout.writer, inputs.previous_state)
        first_error.evidence = tuple(evidence)
        return first_error

    def _capture_snapshot(self, replica: ServerInstance, replica_count: int) -> ModelSnapshot:
        spec = get_spec_without_generated_key(replica)
        version = self._server_versions.get_version(replica)
        profile = version.manifest.get_profile(spec.profile)
        return ModelSnapshot(replica_count, version, profile, spec, has_generated_key=spec != replica.spec)

    def _choose_models(
        self, rollout: Rollout, inputs: StackInputs, snapshots: Mapping[str, ModelSnapshot]
    ) -> tuple[list[DesiredModel], list[Error]]:
        """Return the models to restore, and the errors of those whose previous version may no longer run.

        A new model that contradicts the lockfile gets no replicas.
        """
        unfinished_names = set()
        changed_names = set()
        for index, step in enumerate(rollout.observed.steps):
            if index not in rollout.completed_indexes:
                unfinished_names.add(step.model)
            elif step.action in ("start", "replace", "remove"):
                changed_names.add(step.model)
        unlocked_names = set()
        for name, model in rollout.models.items():
            lock_entry = inputs.lock_entries.get(inputs.stack_file.stack.models[name].lock_key)
            if _is_contradicted_by_lock(model, lock_entry, snapshots.get(name)):
                unlocked_names.add(name)
        models = []
        errors = []
        for name, snapshot in snapshots.items():
            is_inconsistent = name in unfinished_names or name in unlocked_names or name not in rollout.models
            if name in changed_names and is_inconsistent:
                try:
                    models.append(self._create_desired_model(name, snapshot))
                except Error as error:
                    errors.append(error)
        for name in sorted((changed_names & unlocked_names) - snapshots.keys()):
            models.append(replace(rollout.models[name], replica_count=0))
        return models, errors

    def _create_desired_model(self, name: str, snapshot: ModelSnapshot) -> DesiredModel:
        with annotate_model_errors(name):
            package = self._resolver.resolve_installed(snapshot.version)
        return DesiredModel(
            name, snapshot.replica_count, package, snapshot.profile, snapshot.spec, snapshot.has_generated_key
        )

    def _restore_models(self, failed_rollout: Rollout, models: Sequence[DesiredModel]) -> None:
        if not models:
            return
        models_by_name = {model.name: model for model in models}
        self._reporter.warn(f"Rolling back to the previous state of {format_list(models_by_name)}")
        writer = failed_rollout.writer
        scope = ObservationScope(
            writer.store, models, writer.state.members, failed_rollout.reservation_ids, ignores_other_models=True
        )
        observed, reservation_ids = self._observer.observe_and_reserve(scope, failed_rollout.leases)
        rollout = Rollout(writer, observed, models_by_name, reservation_ids, failed_rollout.leases)
        self._executor.run(rollout, [model for model in models if model.replica_count])
        if rollout.errors:
            raise rollout.errors[0]

    def _write_final_state(self, writer: StackStateWriter, previous_state: StackState | None) -> None:
        """A stack that was up expects no more replicas than it had or has. After a first `up`, the counts stay."""
        state = writer.state
        if not state.members:
            self._stopper.remove_stack(writer.store)
            return
        if not previous_state:
            return
        current_counts = Counter(record.model for record in state.members.values())
        previous_counts = Counter(previous_state.models) & Counter(state.models)
        replica_counts = dict(current_counts | previous_counts)
        writer.commit(replace(state, models=replica_counts, unhealthy_after=previous_state.unhealthy_after))


def _is_contradicted_by_lock(model: DesiredModel, lock_entry: LockEntry | None, snapshot: ModelSnapshot | None) -> bool:
    """If the stack file now names another package or revision, the lockfile has only the one in `snapshot`."""
    if not lock_entry and snapshot:
        lock_entry = create_lock_entry(snapshot.version)
    return lock_entry is not None and lock_entry != create_lock_entry(model.version)
