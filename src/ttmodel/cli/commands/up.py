import shlex
import sys
from functools import partial
from typing import Annotated

from ttmodel.cli import output
from ttmodel.cli.announcement import print_request_example
from ttmodel.cli.options import Json, StackPath, create_option
from ttmodel.cli.session import open_client
from ttmodel.errors import UsageError
from ttmodel.utils.formatting import format_list, format_size, shorten_digest
lazy from ttmodel.stacks.options import UpOptions
lazy from ttmodel.stacks.results import StepSummary, UpResult
lazy from ttmodel.stacks.stack_file import read_stack_file


def run_up(
    file: StackPath = None,
    dry_run: Annotated[bool, create_option("--dry-run", "Print the steps, and change nothing.")] = False,
    update: Annotated[
        bool, create_option("--update", "Use the newest versions instead of those in tt-stack.lock.")
    ] = False,
    foreground: Annotated[
        bool,
        create_option("--foreground", "Keep running, and take the stack down when interrupted. For service managers."),
    ] = False,
    require_key: Annotated[
        bool, create_option("--require-key", "Fail if the stack would admit clients without an API key.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Serve the models of a stack file behind one URL, and keep them running.

    Run it again after you edit the file. It changes only what differs, one replica at a time. If a startup fails, the
    old version keeps serving. The smallest file is `models: {chat: {package: ORG/NAME}}`.
    """
    if dry_run and foreground:
        raise UsageError("--dry-run and --foreground cannot be used together", "Remove one of them.")
    print_result = partial(_print_result, as_json=as_json, dry_run=dry_run)
    if foreground:
        options = UpOptions(file, update=update, foreground=True, require_key=require_key)
        with open_client() as client:
            client.services.foreground_runner.run(read_stack_file(file), options, on_ready=print_result)
        return
    with open_client() as client:
        result = client.up(file, update=update, dry_run=dry_run, require_key=require_key)
    print_result(result)


def _print_result(result: UpResult, *, as_json: bool, dry_run: bool) -> None:
    if as_json:
        output.print_json(result)
    elif dry_run:
        _print_plan(result)
    else:
        _print_summary(result)
    sys.stdout.flush()  # With --foreground, the process keeps running.


def _print_plan(result: UpResult) -> None:
    rows = [(step.model, _describe_step(step), ",".join(map(str, step.devices)) or None) for step in result.steps]
    _print_models(result)
    output.print_lines("")
    output.print_table([("MODEL", "STEP", "DEVICES"), *rows])
    output.print_lines("", f"To fetch: {format_size(result.bytes_to_fetch)}. The endpoint is {result.endpoint}/v1")


def _describe_step(step: StepSummary) -> str:
    if step.action == "replace":
        position = "in its place" if step.in_place else "beside it"
        return f"replace {step.replica} {position}"
    verb = "wait for" if step.action == "wait" else step.action
    return f"{verb} {step.replica or 'a replica'}"


def _print_models(result: UpResult) -> None:
    rows: list[tuple[object, ...]] = [("MODEL", "PACKAGE", "REVISION", "PROFILE", "REPLICAS")]
    for model in result.models:
        revision = shorten_digest(model.revision) if model.revision else None
        rows.append((model.name, model.package, revision, model.profile, model.replicas))
    output.print_table(rows)


def _print_summary(result: UpResult) -> None:
    is_new = all(step.action == "start" for step in result.steps)
    changed_models = dict.fromkeys(step.model for step in result.steps if step.action != "keep")
    if is_new:
        detail = ""
    elif changed_models:
        detail = f". Changed: {format_list(changed_models)}"
    else:
        detail = ". Nothing has changed"
    output.print_text(f"The stack {result.name} is up{detail}", "")
    _print_models(result)
    output.print_lines("")
    quoted_name = shlex.quote(result.name)
    rows = [
        ("Endpoint", f"{result.endpoint}/v1"),
        ("Log", f"tt-model logs -f {quoted_name}"),
        ("Stop", f"tt-model down {quoted_name}"),
    ]
    output.print_pairs(rows, indent="  ", line_end=" \\")
    if is_new:
        print_request_example(result.endpoint, result.models[0].name, has_key=result.requires_key)
