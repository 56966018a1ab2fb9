"""Finds all the problems in a recipe at once, by running the rules on the fields that match the schema."""

import copy
from collections.abc import Sequence
from typing import Any

from ttmodel.builder.recipe import rules, runtime_rules
from ttmodel.builder.recipe.partial_manifest import create_partial_manifest
from ttmodel.manifest.hardware import parse_hardware
from ttmodel.manifest.kinds import DEFAULT_KIND, KINDS
from ttmodel.validation import schema
from ttmodel.validation.misspellings import MISSING_FIELD_CODES, is_misspelled
from ttmodel.validation.schema import FieldPath, Problem, ProblemCode

_ALTERNATIVE_KEYS: dict[str, tuple[str, ...]] = {
    "url": ("file",),
    **dict.fromkeys(rules.ORIGIN_KEYS, rules.ORIGIN_KEYS),
}
"""The keys that can replace a required key."""


def find_recipe_problems(document: object) -> list[Problem]:
    """Return the problems of the recipe `document`, without those that only follow from another problem."""
    schema_problems = schema.find_problems(document, "recipe")
    if not isinstance(document, dict):
        return schema_problems
    valid_fields = copy.deepcopy(document)
    invalid_paths = []
    for problem in schema_problems:
        removed_path = _remove_field(valid_fields, problem.path)
        if removed_path:
            invalid_paths.append(removed_path)
    invalid_paths += [problem.path for problem in schema_problems if problem.code is ProblemCode.MISSING]
    manifest = create_partial_manifest(_fill_required_fields(valid_fields))
    conflicts = [*rules.iter_problems(valid_fields, manifest), *runtime_rules.iter_problems(valid_fields, manifest)]
    conflicts = [problem for problem in conflicts if not _is_consequence(problem, invalid_paths, valid_fields)]
    unknown_paths = [problem.path for problem in schema_problems if problem.code is ProblemCode.UNKNOWN_KEY]
    problems = dict.fromkeys([*schema_problems, *conflicts])
    return [problem for problem in problems if not is_misspelled(problem, unknown_paths)]


def _remove_field(document: dict[str, Any], path: FieldPath) -> FieldPath:
    """Remove the innermost key on the path and return its path. List entries stay, to keep their indexes."""
    while path and isinstance(path[-1], int):
        path = path[:-1]
    parent: Any = document
    try:
        for step in path[:-1]:
            parent = parent[step]
        del parent[path[-1]]
    except LookupError:
        return ()
    return path


def _fill_required_fields(valid_fields: dict[str, Any]) -> dict[str, Any]:
    """Return the recipe with placeholders for the missing required fields, which the schema has already reported."""
    profiles = valid_fields.get("serve_profiles", [])
    blocks = (valid_fields.get("serve", {}), *profiles)
    labels = (parse_hardware(block.get("hardware", "")) for block in blocks)
    arch = next((label.arch for label in labels if label), "blackhole")
    recipe = {"name": "unnamed", "arch": arch, **valid_fields}

    needs_weights = "weights" in recipe or not KINDS[recipe.get("kind", DEFAULT_KIND)].is_custom
    if needs_weights and not _has_repo(recipe.get("weights", {})):
        recipe["weights"] = "/"
    recipe["auxiliary_weights"] = list(filter(_has_repo, recipe.get("auxiliary_weights", ())))
    recipe["serve_profiles"] = [{"name": f"[{index}]", **profile} for index, profile in enumerate(profiles)]

    extensions = recipe.get("extensions", {})
    guards = [guard for guard in extensions.get("guards", ()) if "reason" in guard]
    examples = []
    for index, example in enumerate(extensions.get("examples", ())):
        if isinstance(example, dict):
            examples.append({"name": f"[{index}]", "path": "/", **example})
    recipe["extensions"] = {**extensions, "guards": guards, "examples": examples}
    return recipe


def _has_repo(weights: Any) -> bool:
    return isinstance(weights, str) or "repo" in weights


def _is_consequence(problem: Problem, invalid_paths: Sequence[FieldPath], valid_fields: dict[str, Any]) -> bool:
    """Return whether a rule may have failed only because an invalid field was removed before the rule ran."""
    path = problem.path
    if any(_is_within(path, invalid_path) for invalid_path in invalid_paths):
        return True
    if problem.code in (*MISSING_FIELD_CODES, ProblemCode.NOT_ONE_ORIGIN):
        if path[0] in ("serve", "serve_profiles"):
            return _has_invalid_profile_source(problem, invalid_paths)
        if _has_invalid_child_or_alternative(path, invalid_paths):
            return True
    if path == ("default_profile",):
        has_unnamed_profile = any("name" not in profile for profile in valid_fields.get("serve_profiles", ()))
        return ("serve_profiles",) in invalid_paths or has_unnamed_profile
    if path == ("runtime", "command") and (("extensions", "port") in invalid_paths or ("weights",) in invalid_paths):
        return True
    if path[0] != "runtime":
        return False
    if ("kind",) in invalid_paths:
        return True
    has_invalid_extra_code = any(_is_within(invalid_path, ("source", "extra_code")) for invalid_path in invalid_paths)
    return problem.code is ProblemCode.NOT_IN_IMAGE and has_invalid_extra_code


def _has_invalid_profile_source(problem: Problem, invalid_paths: Sequence[FieldPath]) -> bool:
    """Return whether a field that could have supplied or required the missing profile setting is invalid."""
    if problem.code is ProblemCode.REQUIRED_BY_KIND and ("kind",) in invalid_paths:
        return True
    source_paths = (("serve",), ("serve_profiles",), ("serve", problem.path[-1]))
    return any(invalid_path in source_paths for invalid_path in invalid_paths)


def _has_invalid_child_or_alternative(path: FieldPath, invalid_paths: Sequence[FieldPath]) -> bool:
    alternative_keys = _ALTERNATIVE_KEYS.get(str(path[-1]), ())
    for invalid_path in invalid_paths:
        is_alternative = invalid_path[:-1] == path[:-1] and invalid_path[-1] in alternative_keys
        if is_alternative or _is_within(invalid_path, path):
            return True
    return False


def _is_within(path: FieldPath, parent: FieldPath) -> bool:
    return path[: len(parent)] == parent
