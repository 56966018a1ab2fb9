"""Prepares and checks the inputs that all exports share."""

import re
from dataclasses import replace

from ttmodel.errors import UsageError
from ttmodel.launch.spec import ServerSpec
from ttmodel.manifest.kinds import API_KEY_VARIABLE
lazy from ttmodel.settings import Settings
lazy from ttmodel.stacks.stack_file import StackFile
lazy from ttmodel.storage import LocalStorage
lazy from ttmodel.store.stack_keys import StackKeyRecord


def add_secret_placeholders(spec: ServerSpec) -> ServerSpec:
    """Return `spec` with a placeholder for every secret, so that its value does not have to be on this machine.

    An export contains only the names of secrets.
    """
    placeholders = {name: "" for name, value in spec.env.items() if value is None}
    if API_KEY_VARIABLE in placeholders:
        placeholders[API_KEY_VARIABLE] = "placeholder"  # An empty key is rejected.
    if spec.with_token:
        placeholders["HF_TOKEN"] = ""
    return replace(spec, with_token=False, secrets=placeholders)


def check_utf8(*texts: str) -> None:
    """Raise `UsageError` if one of `texts` was decoded from bytes that are not UTF-8."""
    for text in texts:
        if re.search("[\ud800-\udfff]", text):
            raise UsageError(f"{text!a} is not UTF-8, so it cannot be exported", "Use UTF-8 for all text and paths.")


def uses_key_variable(stack_file: StackFile, settings: Settings, storage: LocalStorage) -> bool:
    """Return whether the stack's key comes from TT_MODEL_API_KEY, now or in a previous `up`."""
    if stack_file.keys_path:
        return False
    if settings.api_key:
        return True
    return bool(StackKeyRecord.from_stack_name(storage.layout, stack_file.stack.name).read())
