"""Validates a stack file against its schema, and against the rules that a schema cannot express."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ttmodel.errors import UsageError
from ttmodel.launch.overrides import VISIBLE_DEVICES_PATTERN, check_arguments, iter_flags, validate_api_key
from ttmodel.manifest.image_name import parse_image_name
from ttmodel.manifest.kinds import API_KEY_VARIABLE
from ttmodel.manifest.reference import UnexpectedTagError, is_path_like, is_url, parse_reference
from ttmodel.stacks.spec.listen import parse_listen
from ttmodel.validation import schema
from ttmodel.validation.misspellings import is_misspelled
from ttmodel.validation.schema import FieldPath, Problem, ProblemCode, format_value

_USE_LISTEN = "`up` chooses each server's address and port. Set the stack's own with `listen`."
_USE_API_KEYS = "Put the keys in a file, and name that file with `api_keys`."
_FIX_BY_FLAG = {
    "--port": _USE_LISTEN,
    "--host": _USE_LISTEN,
    "--hf-token": "Add `HF_TOKEN:` without a value to `env`, which passes your own variable as a secret.",
}


def find_stack_problems(document: object) -> list[Problem]:
    """Return all the problems of the stack file `document`. A rule is skipped for a field that the schema rejects."""
    problems = [_rewrite_message(problem, document) for problem in schema.find_problems(document, "stack")]
    if not isinstance(document, dict):
        return problems
    invalid_fields = {(problem.path, problem.key) for problem in problems}
    unknown_paths = [problem.path for problem in problems if problem.code is ProblemCode.UNKNOWN_KEY]
    problems += [
        problem for problem in _iter_rule_problems(document) if (problem.path, problem.key) not in invalid_fields
    ]
    return [problem for problem in problems if not is_misspelled(problem, unknown_paths)]


def _rewrite_message(problem: Problem, document: Any) -> Problem:
    """Return `problem` with a message that is specific to stack files.

    The schema allows numbers and booleans for the sake of editors, but every such value is read as text.
    """
    if problem.key is not None:
        return replace(problem, message=f"each key {problem.message}")
    match problem.path:
        case ("models", name) if problem.code is ProblemCode.INVALID and isinstance(document["models"][name], str):
            return replace(problem, message=f"{problem.message}. Write it like {{package: ORG/NAME}}.")
        case ("models", name, "args" | "env" as key, item) if not isinstance(document["models"][name][key][item], str):
            return replace(problem, message="must be text. Put it in quotes.")
        case ("models", _, "args"):
            return replace(problem, message="must be a list with one word in each entry, like [--seed, 7]")
        case ("models", _, "env"):
            return replace(problem, message="must be a map, like {LOG: debug}")
    return problem


def _iter_rule_problems(document: Mapping[str, Any]) -> Iterator[Problem]:
    yield from _iter_listen_problems(document)
    models = document.get("models")
    if not isinstance(models, dict):
        return
    for name, model in models.items():
        if not name.isprintable():
            yield Problem(("models",), f"each key must be printable text, not {name!a}", key=name)
        if isinstance(model, dict):
            yield from _iter_model_problems(("models", name), model)


def _iter_listen_problems(document: Mapping[str, Any]) -> Iterator[Problem]:
    text = document.get("listen")
    if not isinstance(text, str):
        return
    listen = parse_listen(text)
    if not listen:
        form = "HOST:PORT, with an IP address, [IPv6] or localhost and a port from 1 to 65535"
        yield Problem(("listen",), f"must be {form}, not {format_value(text)}. Write it like 127.0.0.1:8000.")
    elif not listen.address.is_loopback and "api_keys" not in document:
        advice = f"Other machines can reach {text}, so name a file with one key on each line."
        yield schema.make_missing_problem(("api_keys",), advice)


def _iter_model_problems(path: FieldPath, model: Mapping[str, Any]) -> Iterator[Problem]:
    validators = {"package": _find_package_error, "runtime": _find_package_error, "image": _find_image_error}
    for key, find_error in validators.items():
        if isinstance(model.get(key), str):
            message = find_error(model[key])
            if message:
                yield Problem((*path, key), message)
    if "image" in model and "runtime" in model:
        yield Problem((*path, "runtime"), "cannot be used together with `image`. Remove one of them.")
    if isinstance(model.get("args"), list):
        yield from _iter_argument_problems((*path, "args"), model["args"])
    if isinstance(model.get("env"), dict):
        yield from _iter_variable_problems((*path, "env"), model["env"])


def _find_package_error(package: str) -> str | None:
    if is_path_like(package):
        return None
    try:
        parse_reference(package)
    except UsageError as error:
        if is_url(package) or isinstance(error, UnexpectedTagError):
            return f"{error.cause}. {error.fix}"
        forms = "ORG/NAME[@REVISION], oci://HOST/REPO[:TAG], an installed NAME or a path that starts with ./"
        return f"must be {forms}, not {format_value(package)}"
    return None


def _find_image_error(image: str) -> str | None:
    try:
        parse_image_name(image)
    except UsageError as error:
        return f"{error.cause}. {error.fix}"
    return None


def _iter_argument_problems(path: FieldPath, args: list[Any]) -> Iterator[Problem]:
    for index, argument in enumerate(args):
        if not isinstance(argument, str):
            continue
        for flag, _ in iter_flags([argument]):
            try:
                check_arguments([flag])
            except UsageError as error:
                yield Problem((*path, index), f"{error.cause}. {_FIX_BY_FLAG.get(flag, _USE_API_KEYS)}")


def _iter_variable_problems(path: FieldPath, env: Mapping[str, Any]) -> Iterator[Problem]:
    for name in filter(VISIBLE_DEVICES_PATTERN.match, env):
        message = f"{name} would use devices without reserving them. Remove it, because `up` chooses the devices."
        yield Problem(path, message, key=name)
    key = env.get(API_KEY_VARIABLE)
    if isinstance(key, str) and not _is_valid_api_key(key):
        yield Problem((*path, API_KEY_VARIABLE), f"is not a key that an HTTP header can hold. {_USE_API_KEYS}")


def _is_valid_api_key(key: str) -> bool:
    try:
        return bool(validate_api_key(key))
    except UsageError:
        return False
