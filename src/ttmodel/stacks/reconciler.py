"""`up`: makes a stack's replicas and its gateway match its file."""

from contextlib import ExitStack

from ttmodel.errors import Error
from ttmodel.events import Reporter
from ttmodel.host import liveness
from ttmodel.stacks.access import AccessManager, choose_rollout_state
from ttmodel.stacks.gateway_control import GatewayController
from ttmodel.stacks.lock_updates import LockUpdater
from ttmodel.stacks.options import UpOptions, add_options_to_hints
from ttmodel.stacks.planning import StackPlan, StackPlanner
from ttmodel.stacks.repository import StackRepository
from ttmodel.stacks.results import UpResult
from ttmodel.stacks.rollback import ModelSnapshot, StackRollback
from ttmodel.stacks.rollout import Rollout, RolloutExecutor
from ttmodel.stacks.stack_file import StackFile
from ttmodel.stacks.state import StackStateWriter


class StackReconciler:
    """Plans an `up`, runs its rollout, and then either records it or rolls it back."""

    def __init__(
        self,
        *,
        planner: StackPlanner,
        executor: RolloutExecutor,
        rollback: StackRollback,
        lock_updater: LockUpdater,
        access: AccessManager,
        gateway: GatewayController,
        stacks: StackRepository,
        reporter: Reporter,
    ) -> None:
        self._planner = planner
        self._executor = executor
        self._rollback = rollback
        self._lock_updater = lock_updater
        self._access = access
        self._gateway = gateway
        self._stacks = stacks
        self._reporter = reporter

    def reconcile(self, stack_file: StackFile, options: UpOptions) -> UpResult:
        """Start, replace and remove replicas until the stack matches `stack_file`. A dry run only returns the plan.

        Nothing is downloaded or stopped until the whole plan is known to fit. The lockfile, `listen` and the keys
        change last, so a failure leaves them as they were.
        """
        with add_options_to_hints(options):
            if options.dry_run:
                return self._planner.plan(stack_file, options).to_result()
            self._executor.check_settings()
            with self._stacks.lock_stack(stack_file.stack.name), ExitStack() as exit_stack:
                plan = self._planner.plan_and_reserve(stack_file, options, exit_stack)
                self._apply_plan(plan, options, exit_stack)
            return plan.to_result()

    def _apply_plan(self, plan: StackPlan, options: UpOptions, exit_stack: ExitStack) -> None:
        inputs = plan.inputs
        snapshots = self._rollback.capture_snapshots(plan.observed, exit_stack)
        desired_state = inputs.create_state(plan, exit_stack.enter_context(liveness.create_liveness_token()))
        rollout_state = choose_rollout_state(inputs.store, desired_state, inputs.previous_state)
        writer = StackStateWriter(gateway=self._gateway, store=inputs.store, state=rollout_state)
        exit_stack.callback(writer.cancel_event.set)
        rollout = Rollout(
            writer=writer,
            observed=plan.observed,
            models={model.name: model for model in plan.models},
            reservation_ids=plan.reservation_ids,
            leases=exit_stack,
            excluded_ports=frozenset({desired_state.port}),
        )
        self._access.record_first_key(inputs.store.name, desired_state)
        try:
            self._run_rollout(plan, rollout, snapshots)
            self._lock_updater.record_versions(
                inputs.stack_file, plan.models, rollout.fetched_packages, inputs.lock_entries, update=options.update
            )
            self._access.apply(writer, desired_state)
        except Error:
            self._access.warn_if_not_applied(writer, desired_state)
            raise
        except KeyboardInterrupt:
            if not options.foreground:
                self._access.warn_if_not_applied(writer, desired_state)
                self._report_interruption(inputs.stack_file, options)
            raise

    def _run_rollout(self, plan: StackPlan, rollout: Rollout, snapshots: dict[str, ModelSnapshot]) -> None:
        try:
            rollout.writer.commit(rollout.writer.state)
        except Error:
            self._rollback.restore_state(rollout.writer, plan.inputs.previous_state)
            raise
        self._executor.run(rollout, plan.models_to_fetch)
        if rollout.errors:
            raise self._rollback.roll_back(rollout, plan.inputs, snapshots)
        self._executor.wait_for_models(rollout)

    def _report_interruption(self, stack_file: StackFile, options: UpOptions) -> None:
        environment = " with the same TT_MODEL_API_KEY" if self._access.uses_key_variable(stack_file) else ""
        resume_hint = f"Run `{options.format_command()}`{environment} to finish"
        stop_hint = f"`tt-model down {stack_file.stack.name}` to stop everything"
        self._reporter.info(
            f"The gateway and the replicas that have started keep running. {resume_hint}, or {stop_hint}"
        )
