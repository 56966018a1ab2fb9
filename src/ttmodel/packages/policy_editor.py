"""`trust`: changes the user's policy. The machine's policy is only read."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ttmodel.errors import Error, TrustPolicyError, UsageError, format_suggestions, suppress_and_log
from ttmodel.trust.keys import PublicKey, read_public_key
from ttmodel.trust.policy import POLICY_FILE, TrustRule, normalize_pattern, read_policy, write_policy
from ttmodel.utils.formatting import format_list
from ttmodel.utils.locking import acquire_lock
lazy from ttmodel.events import Reporter
lazy from ttmodel.packages.policy import TrustPolicy
lazy from ttmodel.settings import Settings
lazy from ttmodel.storage import LocalStorage

_LIST_POLICY_FIX = "`tt-model trust list` shows it. Only an administrator can change the one in /etc/tt-model."


class PolicyEditor:
    """Edits the rules of the user's policy, and warns of installed packages that the result rejects."""

    def __init__(self, *, settings: Settings, reporter: Reporter, storage: LocalStorage, policy: TrustPolicy) -> None:
        self._settings = settings
        self._reporter = reporter
        self._storage = storage
        self._policy = policy

    def add_key(self, key_path: Path, pattern: str) -> PublicKey:
        """Trust the public key at `key_path` for the package ids that match `pattern`, and return it."""
        pattern = normalize_pattern(pattern)
        key = read_public_key(key_path)
        owner = pattern.partition("/")[0]
        if "." in owner:
            self._reporter.warn(
                f"This pattern is for the owner {owner} on the Hub. For a registry, use 'oci://{pattern}'"
            )
        with self._edit_rules() as rules:
            rule = rules.get(pattern) or TrustRule(pattern, (), self._settings.config_directory / POLICY_FILE)
            rules[pattern] = replace(rule, keys=tuple(dict.fromkeys((*rule.keys, key))))
        return key

    def remove_key(self, name: str, pattern: str | None) -> tuple[PublicKey, list[TrustRule]]:
        """Remove the key `name` from the rule of `pattern`, or from all rules. Returns it and the changed rules.

        A rule stays even without a key, and then rejects every package.
        """
        with self._edit_rules() as rules:
            selected_rules = [_get_rule(rules, pattern)] if pattern else list(rules.values())
            removed_key = _get_key(name, [*rule.keys for rule in selected_rules])
            changed_rules = []
            for rule in selected_rules:
                if removed_key in rule.keys:
                    rules[rule.pattern] = replace(rule, keys=tuple(key for key in rule.keys if key != removed_key))
                    changed_rules.append(rules[rule.pattern])
        return removed_key, changed_rules

    def remove_pattern(self, pattern: str) -> None:
        """Remove the rule of `pattern`, so that it no longer requires a signature."""
        with self._edit_rules() as rules:
            del rules[_get_rule(rules, pattern).pattern]

    @contextmanager
    def _edit_rules(self) -> Iterator[dict[str, TrustRule]]:
        directory = self._settings.config_directory
        with acquire_lock(self._storage.layout.get_lock_path("trust policy")):
            rules = {rule.pattern: rule for rule in read_policy(directory)}
            yield rules
            write_policy(directory, rules.values())
        with suppress_and_log(Error, OSError):
            self._warn_of_rejected_packages()

    def _warn_of_rejected_packages(self) -> None:
        versions = [installed.current for installed in self._storage.index.list_installed()]
        rejected_ids = [version.id for version in versions if not self._policy.is_allowed(version)]
        if rejected_ids:
            self._reporter.warn(
                f"These installed packages have no trusted signature, and will not start: {format_list(rejected_ids)}. "
                "Servers that are running stay"
            )


def _get_rule(rules: dict[str, TrustRule], pattern: str) -> TrustRule:
    rule = rules.get(pattern.lower())
    if not rule:
        fix = format_suggestions(pattern, rules) + _LIST_POLICY_FIX
        raise TrustPolicyError(f"Your policy has no pattern {pattern!a}", fix)
    return rule


def _get_key(name: str, keys: list[PublicKey]) -> PublicKey:
    """`name` is the key's file, its name in the policy, or a prefix of its id."""
    if Path(name).is_file():
        name = read_public_key(Path(name)).id
    is_id_prefix = re.fullmatch("[0-9a-f]{8,64}", name)

    def matches_name(key: PublicKey) -> bool:
        return name in (key.name, f"{key.name}.pub") or bool(is_id_prefix and key.id.startswith(name))

    matches = list(dict.fromkeys(filter(matches_name, keys)))
    if len(matches) > 1:
        raise UsageError(f"Several keys are named {name}", "Name one by its id, which `tt-model trust list` shows.")
    if not matches:
        fix = format_suggestions(name, (key.name for key in keys)) + _LIST_POLICY_FIX
        raise TrustPolicyError(f"Your policy has no key {name}", fix)
    return matches[0]
