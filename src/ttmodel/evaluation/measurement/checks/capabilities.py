"""Detects a server's capabilities from its flags and its replies."""

import re
import shlex
from collections.abc import Sequence

from ttmodel.errors import suppress_and_log
from ttmodel.evaluation.measurement.checks.checker import Capabilities
from ttmodel.inference.replies import REASONING_START, Reply
from ttmodel.launch.overrides import iter_flags
from ttmodel.manifest.measurements import NO_CHAT_PATTERN
from ttmodel.manifest.profiles import Profile

_PARSER_IN_JSON = re.compile(r'"reasoning_parser"\s*:\s*"[^"]')
_HARMONY_PARSER = "openai"
"""vLLM's tool parser for gpt-oss, whose format always has a channel for reasoning."""


def get_declared_capabilities(profile: Profile, command: Sequence[str]) -> Capabilities:
    """Return the capabilities that the flags declare. `command` is the container's, with the flags of `serve`."""
    flags = dict(iter_flags((*profile.args, *command)))
    with suppress_and_log(ValueError, IndexError):  # The launcher of a fork takes all of vLLM's flags in one argument.
        flags |= dict(iter_flags(shlex.split(command[command.index("--additional-server-args") + 1])))
    tool_parser = flags.get("--tool-call-parser", profile.tool_parser or None)
    has_parser = bool(
        profile.reasoning_parser
        or flags.keys() & {"--reasoning-parser", "--structured-outputs-config.reasoning-parser"}
        or _PARSER_IN_JSON.search(flags.get("--structured-outputs-config", ""))
        or tool_parser == _HARMONY_PARSER
    )
    return Capabilities(
        tools=tool_parser is not None, reasoning=has_parser, max_num_seqs=profile.max_num_seqs, has_parser=has_parser
    )


def has_reasoning(reply: Reply) -> bool:
    """Return whether `reply` has reasoning. A server without a reasoning parser leaves it in the content."""
    return bool(reply.reasoning.strip()) or reply.text.lstrip().startswith(REASONING_START)


def is_chat_unsupported(reply: Reply, serves_openai: bool) -> bool:
    """Return whether `reply`, to a simple chat request, shows that the server has no chat route.

    A custom server may also treat the request as one of its own API, and then reject it or respond to it.
    """
    if NO_CHAT_PATTERN.search(reply.error or ""):
        return True
    if serves_openai:
        return False
    return reply.status in (400, 415, 422) or (reply.status == 200 and not reply.text_chunks)
