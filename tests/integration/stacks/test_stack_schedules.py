"""A seeded schedule of edits, kills and crashes under continuous load."""

import random
import threading
import time
from dataclasses import dataclass

import httpx2
import pytest
from support.manifests import LABEL
from support.processes import wait_until
from support.schedules import IS_FULL_RUN
from support.stacks import Chips, Stack, inject_fault

SEED_COUNT = 2 if IS_FULL_RUN else 1
ACTION_COUNT = 50 if IS_FULL_RUN else 24
MODELS = ("a", "b")


@dataclass(frozen=True)
class Attempt:
    model: str
    start_time: float
    end_time: float
    outcome: object


class FaultSchedule:
    def __init__(self, cli, seed):
        cli.create_host("quietbox2" if seed % 2 else "p150", None if seed % 2 else 4)
        cli.publish()
        self.cli = cli
        self.rng = random.Random(seed)
        self.chips = Chips(cli)
        self.stack = Stack(cli)
        self.models = {"a": {"replicas": 2}, "b": {"replicas": 1}}
        self.attempts = []
        self.stop_event = threading.Event()
        self.outages = []
        """For each kill or crash, its start time, its end time and the affected models."""
        self.stack.write(**self.models).run_up()

    def send_requests(self, model):
        while not self.stop_event.wait(0.02):
            start_time = time.monotonic()
            try:
                outcome = self.stack.post(model, pause=0.1).status_code
            except httpx2.ConnectError:
                outcome = "refused"
            except httpx2.TransportError as error:
                outcome = repr(error)
            self.attempts.append(Attempt(model, start_time, time.monotonic(), outcome))

    def generate_changed_models(self):
        model = self.rng.choice(MODELS)
        changed_spec = {"replicas": self.rng.randint(1, 2), "env": {"A": str(self.rng.randrange(2))}}
        return self.models | {model: changed_spec}

    def apply_edit(self):
        self.models = self.generate_changed_models()
        self.stack.write(**self.models).run_up()
        for model, spec in self.models.items():
            assert self.stack.get_env_values(model, "A") == [spec.get("env", {}).get("A")] * spec["replicas"]
        assert len(self.cli.list_containers()) == sum(model_spec["replicas"] for model_spec in self.models.values())

    def apply_failing_edit(self):
        model = self.rng.choice(MODELS)
        failing_spec = self.models[model] | {"env": {"STAND_IN_CRASH": "ValueError: on purpose"}}
        assert "on purpose" in self.stack.write(**self.models | {model: failing_spec}).run_up_expecting_failure().err

    def kill_up_command(self):
        process = self.cli.start("up", "-f", self.stack.write(**self.generate_changed_models()).file)
        time.sleep(self.rng.uniform(0.2, 2))
        process.kill()
        self.stack.write(**self.models).run_up()

    def terminate_replica(self, terminate):
        replica = self.rng.choice(wait_until(self.stack.list_replicas))
        start_time = time.monotonic()
        terminate(replica)
        self.outages.append((start_time, time.monotonic(), [replica.labels[f"{LABEL}.stack-model"]]))
        replica_count = sum(model_spec["replicas"] for model_spec in self.models.values())
        started_at = replica.attrs["State"]["StartedAt"]
        wait_until(
            lambda: all(container.attrs["State"]["StartedAt"] != started_at for container in self.stack.list_replicas())
        )
        wait_until(
            lambda: [row["state"] for row in self.stack.list_rows()] == ["ready"] * (replica_count + 1), timeout=90
        )

    def kill_replica(self):
        self.terminate_replica(lambda replica: replica.kill())

    def inject_replica_crash(self):
        self.terminate_replica(lambda replica: inject_fault(self.cli.get_endpoint(replica), "crash"))

    def remove_replica(self):
        self.terminate_replica(lambda replica: replica.remove(force=True))

    def kill_gateway(self):
        start_time = time.monotonic()
        self.stack.kill_gateway()
        self.outages.append((start_time, time.monotonic(), MODELS))
        self.stack.write(**self.models).run_up()

    def is_acceptable(self, attempt):
        """Return whether `attempt` succeeded, was not accepted, or overlapped an outage of its model."""
        if attempt.outcome in (200, 503, "refused"):
            return True
        return any(
            attempt.model in models and attempt.start_time <= end_time + 0.2 and start_time <= attempt.end_time
            for start_time, end_time, models in self.outages
        )


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_no_device_collides_and_only_killed_processes_lose_accepted_requests(cli, seed):
    schedule = FaultSchedule(cli, seed)
    client_threads = [threading.Thread(target=schedule.send_requests, args=(model,)) for model in MODELS]
    edits = [schedule.apply_edit, schedule.apply_edit, schedule.apply_failing_edit, schedule.kill_up_command]
    faults = [schedule.kill_replica, schedule.inject_replica_crash, schedule.remove_replica, schedule.kill_gateway]
    for thread in client_threads:
        thread.start()
    try:
        for _ in range(ACTION_COUNT):
            action = schedule.rng.choice(edits + faults)
            print(action.__name__)
            action()
            assert "collision" not in schedule.chips.read_events()
            wait_until(lambda: all(map(schedule.stack.is_responding, MODELS)))
    finally:
        schedule.stop_event.set()
        for thread in client_threads:
            thread.join()
        print(cli.start("logs", schedule.stack.name).wait().out)
    assert [attempt for attempt in schedule.attempts if not schedule.is_acceptable(attempt)] == []
    assert sum(attempt.outcome == 200 for attempt in schedule.attempts) > 5 * ACTION_COUNT
