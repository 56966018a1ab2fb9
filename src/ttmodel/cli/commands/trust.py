import shlex
from pathlib import Path
from typing import Annotated, Any

from ttmodel.cli import output
from ttmodel.cli.help import App
from ttmodel.cli.keys import read_passphrase
from ttmodel.cli.options import Json, create_argument, create_option
from ttmodel.cli.session import open_client
from ttmodel.errors import UsageError
from ttmodel.utils.formatting import shorten_digest
lazy from ttmodel.trust.keys import generate_key_pair
lazy from ttmodel.trust.policy import TrustRule

command_group = App(help="Create signing keys, and choose whose signature a package needs.")


@command_group.command("keygen")
def run_keygen(
    name: Annotated[str, create_argument("NAME", "The files are NAME.key and NAME.pub.")], as_json: Json = False
) -> None:
    """Create a pair of keys for `push --sign` and `save --sign`.

    The passphrase comes from TT_MODEL_KEY_PASSWORD, or is asked for on a terminal. It may be empty.
    """
    name = name.removesuffix(".key")
    if not name or name.endswith("/"):
        raise UsageError("The key has no name", "Give one, as in `tt-model trust keygen lab`.")
    private_path = Path(f"{name}.key")
    public_path = Path(f"{name}.pub")
    key = generate_key_pair(
        private_path, public_path, lambda: read_passphrase("Passphrase (leave it empty for none)", is_new=True)
    )
    if as_json:
        output.print_json({"key_id": key.id, "private_key": str(private_path), "public_key": str(public_path)})
        return
    output.print_lines(
        f"Wrote {private_path}, which must stay secret, and {public_path}. The key's id is {shorten_digest(key.id)}.",
        f"Sign with it: tt-model push --sign {shlex.quote(str(private_path))}",
        f"Trust it:     tt-model trust add {shlex.quote(str(public_path))} --for 'ORG/*'",
    )


@command_group.command("add")
def run_add(
    key: Annotated[Path, create_argument("KEY.pub", "A public key in PEM form.", readable=False)],
    pattern: Annotated[
        str, create_option("--for PATTERN", "The ids that it may sign, such as 'acme/*' or 'oci://HOST/*'.")
    ],
) -> None:
    """Require a signature for the packages that match a pattern, and accept this key's."""
    with open_client() as client:
        added_key = client.services.policy_editor.add_key(key, pattern)
    output.print_lines(f"Trusting {added_key.name} ({shorten_digest(added_key.id)}) for {pattern.lower()}")


@command_group.command("list")
def run_list(as_json: Json = False) -> None:
    """List the patterns and keys of your policy, and of the one in /etc/tt-model."""
    with open_client() as client:
        rules = client.services.trust_policy.list_rules()
    if as_json:
        output.print_json([_encode_rule(rule) for rule in rules])
    elif not rules:
        output.print_lines("There is no trust policy, so no package needs a signature.")
    else:
        rows = [*_format_rows(rule, client.services.settings.config_directory) for rule in rules]
        output.print_table([("PATTERN", "KEY", "NAME", "POLICY"), *rows])


@command_group.command("remove")
def run_remove(
    key: Annotated[str | None, create_argument("KEY", "A key's file, name or id. Its patterns stay.")] = None,
    pattern: Annotated[
        str | None, create_option("--for PATTERN", "The pattern to drop, or to remove KEY from.")
    ] = None,
) -> None:
    """Stop trusting a key, or stop requiring signatures for a pattern."""
    if key:
        with open_client() as client:
            removed_key, rules = client.services.policy_editor.remove_key(key, pattern)
        for rule in rules:
            output.print_lines(
                f"No longer trusting {removed_key.name} ({shorten_digest(removed_key.id)}) for {rule.pattern}"
            )
            if not rule.keys:
                command = f"tt-model trust remove --for {shlex.quote(rule.pattern)}"
                output.print_lines(f"That pattern has no key left, and rejects every package. To drop it: {command}")
    elif pattern:
        with open_client() as client:
            client.services.policy_editor.remove_pattern(pattern)
        output.print_lines(f"Dropped the pattern {pattern.lower()}")
    else:
        raise UsageError("Nothing to remove is named", "Name a KEY, or a pattern with --for.")


def _encode_rule(rule: TrustRule) -> dict[str, Any]:
    keys = [{"key_id": key.id, "name": key.name} for key in rule.keys]
    return {"pattern": rule.pattern, "keys": keys, "file": str(rule.file)}


def _format_rows(rule: TrustRule, config_directory: Path) -> list[tuple[object, ...]]:
    policy = "yours" if rule.file.parent == config_directory else rule.file.parent
    if not rule.keys:
        return [(rule.pattern, None, "no key; all is rejected", policy)]
    return [(rule.pattern, shorten_digest(key.id), key.name, policy) for key in rule.keys]
