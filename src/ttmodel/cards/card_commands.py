"""The card's sections that show commands: example requests, and how each profile is launched."""

import json
import shlex
from collections.abc import Iterator

from ttmodel.cards.markdown import format_code, format_code_block
from ttmodel.errors import Error, suppress_and_log
from ttmodel.launch.overrides import Overrides, is_secret, iter_flags
from ttmodel.launch.vllm import remove_api_key
from ttmodel.launch.workload import make_workload
from ttmodel.manifest.examples import Example
from ttmodel.manifest.kinds import KINDS
from ttmodel.manifest.model import Manifest
from ttmodel.manifest.pins import PinnedWeights
from ttmodel.manifest.profiles import Profile
from ttmodel.validation.json_parser import get_nested_text

PORT = 20000
CHAT_TASKS = ("", "text-generation", "image-text-to-text")


def get_model_name(manifest: Manifest) -> str:
    """Return the `model` that a request to the default profile must specify."""
    flags = dict(iter_flags(manifest.default_profile.args))
    return flags.get("--served-model-name") or flags.get("--alias") or str(manifest.served_name)


def render_example_requests(manifest: Manifest) -> Iterator[str]:
    """Yield the blocks with the manifest's examples, or with a default request for a chat server."""
    task = get_nested_text(manifest.document, "container", "card", "pipeline_tag")
    if manifest.extensions.examples:
        yield "`tt-model curl --example NAME` sends one of these to your server. For curl, use that server's port."
        for example in manifest.extensions.examples:
            expected = f", whose reply holds {format_code(example.expect)}" if example.expect else ""
            yield f"The example {format_code(example.name)}{expected}:"
            yield format_code_block(_format_curl_command(example), "sh")
    elif KINDS[manifest.kind].serves_openai and task in CHAT_TASKS:
        body = {"model": get_model_name(manifest), "messages": [{"role": "user", "content": "Hello!"}]}
        yield format_code_block(_format_curl_command(Example("chat", "/v1/chat/completions", body)), "sh")


def _format_curl_command(example: Example) -> str:
    command = ["curl"]
    # curl would read brackets and braces in a URL as ranges.
    if set("[]{}") & set(example.path):
        command.append("--globoff")
    line = shlex.join([*command, f"http://127.0.0.1:{PORT}{example.path}"])
    if example.body is None:
        return line
    body = json.dumps(example.body, ensure_ascii=False)
    if not body.isprintable():
        body = json.dumps(example.body)
    return f"{line} \\\n  -H 'Content-Type: application/json' \\\n  -d {shlex.quote(body)}"


def render_launch_flags(manifest: Manifest) -> Iterator[str]:
    """Yield the blocks with each profile's command. Profiles with the same command share a block."""
    profiles_by_command: dict[str, list[str]] = {}
    for profile in manifest.profiles:
        with suppress_and_log(Error):
            profiles_by_command.setdefault(_format_launch_command(manifest, profile), []).append(
                format_code(profile.name)
            )
    if profiles_by_command:
        yield "`serve` runs this in the container. `tt-model serve --print` shows the whole launch for your host."
    for command, names in profiles_by_command.items():
        yield f"With {' or '.join(names)}:" if len(names) < len(manifest.profiles) else ""
        yield format_code_block(command, "sh")


def _format_launch_command(manifest: Manifest, profile: Profile) -> str:
    """Return the profile's variables and the server's command, with a line for each variable and flag."""
    pins = [PinnedWeights(ref.repo_id, ref.repo_type, ref.revision) for ref in manifest.all_weights]
    workload = make_workload(manifest.name, manifest, profile, pins, Overrides())
    variables = {name: value for name, value in workload.env.items() if name in profile.env}
    lines = [f"{name}={shlex.quote(value)}" for name, value in variables.items() if not is_secret(name, value)]
    for index, argument in enumerate(remove_api_key(workload.get_server_command(manifest.extensions.port or PORT))):
        if index == 0 or argument.startswith("--"):
            lines.append(shlex.quote(argument))
        else:
            lines[-1] += f" {shlex.quote(argument)}"
    text = " \\\n  ".join(lines)
    return "".join(character for character in text if character.isprintable() or character == "\n")
