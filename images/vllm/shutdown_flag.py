"""Runs the command after this script, without its first --shutdown-timeout if this vLLM may not support that flag."""

import importlib.util
import os
import re
import sys

FLAG = "--shutdown-timeout"


def supports_flag() -> bool:
    """Return whether vLLM is 0.18 or later, or has FLAG in its source: a build from a checkout can have any version."""
    names = []
    for directory in filter(os.path.isdir, sys.path):
        names += os.listdir(directory)
    release = re.search(r"/vllm-(?!0\.18\.0(?:\.dev|rc))(\d+)\.(\d+)", "/" + "/".join(names))
    if release and (int(release[1]), int(release[2])) >= (0, 18):
        return True
    package_directory = os.path.dirname(importlib.util.find_spec("vllm").origin)
    with open(package_directory + "/engine/arg_utils.py", "rb") as source:
        return FLAG.encode() in source.read()


def remove_flag(command: list) -> None:
    for index, argument in enumerate(command):
        if argument == FLAG:
            del command[index : index + 2]
            return
        if f"{FLAG} " in argument:  # The launcher of the fork takes all flags for vLLM in one argument.
            command[index] = re.sub(FLAG + r" \d+", "", argument, count=1)
            return


def main(command: list) -> None:
    try:
        is_supported = supports_flag()
    except Exception:
        is_supported = False
    if not is_supported:
        print(f"tt-model: found no vLLM that knows {FLAG}, so it is left out", flush=True)
        remove_flag(command)
    os.execvp(command[0], command)


main(sys.argv[2:])
