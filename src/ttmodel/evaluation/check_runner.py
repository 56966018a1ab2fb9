"""Runs the checks that a server's profile requires, and keeps their results and all requests."""

from dataclasses import replace
from functools import partial
from typing import Any

from ttmodel.errors import Error
from ttmodel.evaluation.measurement import evidence
from ttmodel.evaluation.measurement.checks.capabilities import (
    get_declared_capabilities,
    has_reasoning,
    is_chat_unsupported,
)
from ttmodel.evaluation.measurement.checks.checker import Capabilities, Checker
from ttmodel.evaluation.measurement.checks.examples import get_check_name, run_examples
from ttmodel.evaluation.measurement.checks.responses import CAPITAL_PROMPT
from ttmodel.evaluation.measurement.checks.suite import (
    CHECKS,
    CheckResult,
    get_default_token_budget,
    get_not_required_result,
    run_checks,
)
from ttmodel.evaluation.session import ServerUnderTest, detect_model
from ttmodel.inference.client import CHAT_PATH, InferenceClient, InferenceRequest, build_chat_request
from ttmodel.manifest.kinds import KINDS
lazy from ttmodel.events import Reporter
lazy from ttmodel.inference.replies import Reply
lazy from ttmodel.manifest.model import Manifest

PROBE_TOKENS = 32


class NoApplicableChecksError(Error):
    """No check applies to the server, so it is neither qualified nor disqualified."""


class CheckRunner:
    """Checks one server. If `run` raises or is never called, the attributes still describe what has run."""

    def __init__(self, server: ServerUnderTest, reporter: Reporter) -> None:
        self._server = server
        self._reporter = reporter
        self._results_by_name: dict[str, CheckResult] = {}
        self._has_seen_reasoning = False
        self.exchanges: list[dict[str, Any]] = []
        """Every request with its response."""
        self.has_started = False
        """Whether the server responded, so that the checks could start."""
        self.model: str | None = None
        self.context_length: int | None = None
        self.max_tokens: int | None = None

    def run(self, client: InferenceClient, max_tokens: int | None) -> None:
        """Run the package's examples, or else the chat checks with at most `max_tokens` in a response."""
        if self._server.examples:
            self.has_started = True
            create_client = partial(self._create_recording_client, client)
            for result in run_examples(self._server.examples, create_client, self._reporter.emit):
                self._results_by_name[result.name] = result
            return
        self._probe_chat(client)
        if max_tokens and self.context_length and max_tokens > self.context_length // 2:
            max_tokens = self.context_length // 2
            self._reporter.warn(f"--max-tokens is lowered to {max_tokens}, half of the context")
        while not self._try_chat_checks(client, max_tokens):
            self._reporter.info("The model reasons, so the checks start again with that in mind")
            self._results_by_name.clear()

    def list_results(self, error: BaseException | None) -> list[CheckResult]:
        """Return a result for every check, including those that `error` has prevented."""
        skip_reason = "the run was interrupted"
        if isinstance(error, Error):
            skip_reason = "the server has stopped" if self.has_started else "there is no server"
        results = [self._get_start_result(error)]
        if self._server.examples:
            for name in map(get_check_name, self._server.examples):
                results.append(self._results_by_name.get(name) or CheckResult(name, "skipped", skip_reason))
            return results
        capabilities = self._get_capabilities()
        for name in CHECKS:
            result = self._results_by_name.get(name) or get_not_required_result(name, capabilities)
            results.append(result or CheckResult(name, "skipped", skip_reason))
        return results

    def _get_start_result(self, error: BaseException | None) -> CheckResult:
        if self.has_started:
            detail = f"the server answers as {self.model}" if self.model else "it is ready"
            return CheckResult("start", "passed", detail)
        if isinstance(error, Error):
            return CheckResult("start", "error", error.cause)
        return CheckResult("start", "skipped", "the run was interrupted")

    def _probe_chat(self, client: InferenceClient) -> None:
        """Send one chat request, which shows whether the server can chat and whether its model reasons."""
        manifest = self._server.version.manifest
        serves_openai = KINDS[manifest.kind].serves_openai
        has_chat_example = bool(manifest.extensions.examples)
        requested_model = None if client.list_models() else _find_example_model(manifest)
        if not (serves_openai or has_chat_example or client.list_models()):
            raise self._create_no_checks_error()
        model, context_length = detect_model(client, requested_model, self._server.profile)
        max_tokens = PROBE_TOKENS
        if context_length:
            max_tokens = min(PROBE_TOKENS, context_length // 4 or 1)
        request = build_chat_request(model, CAPITAL_PROMPT, {"max_tokens": max_tokens, "temperature": 0})
        reply = self._create_recording_client(client, "start").send(request)
        if is_chat_unsupported(reply, serves_openai) and not has_chat_example:
            raise self._create_no_checks_error()
        self.has_started = True
        self.model = model
        self.context_length = context_length

    def _try_chat_checks(self, client: InferenceClient, max_tokens: int | None) -> bool:
        """Run the chat checks. Return False as soon as a response shows that the model reasons, if that is new."""
        capabilities = self._get_capabilities()
        token_budget = max_tokens or get_default_token_budget(capabilities, self.context_length)
        self.max_tokens = token_budget

        def create_checker(name: str) -> Checker:
            recording_client = self._create_recording_client(client, name)
            return Checker(recording_client, str(self.model), self.context_length, token_budget, capabilities)

        for result in run_checks(create_checker, self._reporter.emit):
            self._results_by_name[result.name] = result
            if self._has_seen_reasoning and not capabilities.reasoning:
                return False
        return True

    def _get_capabilities(self) -> Capabilities:
        capabilities = get_declared_capabilities(self._server.profile, self._server.instance.container.command)
        return replace(capabilities, reasoning=capabilities.reasoning or self._has_seen_reasoning)

    def _create_recording_client(self, client: InferenceClient, name: str) -> InferenceClient:
        return replace(client, on_exchange=partial(self._record_exchange, name))

    def _record_exchange(self, name: str, call: InferenceRequest, reply: Reply) -> None:
        self.exchanges.append(evidence.serialize_exchange(name, call, reply))
        if not self._has_seen_reasoning and call.path == CHAT_PATH and has_reasoning(reply):
            self._has_seen_reasoning = True

    def _create_no_checks_error(self) -> NoApplicableChecksError:
        return NoApplicableChecksError(
            f"{self._server.version.id} is not a chat server and has no examples to check",
            "Add requests under `extensions.examples` in its recipe, and package again.",
        )


def _find_example_model(manifest: Manifest) -> str | None:
    """Return the first `model` that a chat example of `manifest` names."""
    for example in manifest.extensions.examples:
        if example.is_chat and isinstance(example.body, dict):
            model = example.body.get("model")
            if isinstance(model, str):
                return model
    return None
