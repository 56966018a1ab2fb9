import csv
import os
import subprocess
from pathlib import Path

from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.factories import build_workload, make_document

from ttmodel.export.formats.shell import render_run_command
from ttmodel.launch.host_info import HostInfo
from ttmodel.launch.launch import Mount, Placement, format_container_name, make_launch
from ttmodel.launch.vendors import EngineCapabilities

SPECIAL_TEXTS = st.text(alphabet=" \t\n\\'\"`$!*?;&|<>(){}#~%,:=-aü\r\x01\x1b\x7f\x9b\u202e", max_size=12)


def build_launch(workload, *mounts):
    return make_launch(
        workload, Placement("image", HostInfo(), EngineCapabilities(), (), 1000, 1000, port=9, mounts=mounts)
    )


def evaluate_in_shells(command, **env):
    script = f'docker() {{ printf "%s\\0" "$@" "$VLLM_API_KEY"; }}\n{command}'
    assert command.replace("\n", "").isprintable()
    bash_output, sh_output = (
        subprocess.check_output([shell, "-c", script], env=os.environ | env) for shell in ("bash", "sh")
    )
    assert bash_output == sh_output
    return os.fsdecode(sh_output).split("\0")[:-1]


@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(SPECIAL_TEXTS, SPECIAL_TEXTS, SPECIAL_TEXTS)
@example("\x1b[8m\n", "not UTF-8: \udcff", "")
def test_special_characters_are_quoted(value, argument, directory_name):
    source = Path(f"/x{directory_name}x")
    launch = build_launch(
        build_workload(make_document("vllm", env={"NOTE": value}), args=(argument,)), Mount(source, "/m")
    )
    arguments = evaluate_in_shells(render_run_command(launch, "docker", {}))
    assert f"NOTE={value}" in arguments
    assert arguments[-2] == argument
    assert next(csv.reader([arguments[arguments.index("--mount") + 1]])) == ["type=bind", f"src={source}", "dst=/m"]


def test_a_secret_is_passed_by_name_and_expanded_by_the_shell():
    launch = build_launch(build_workload(make_document("vllm"), secrets={"VLLM_API_KEY": "sesame"}))
    command = render_run_command(launch, "docker", {"VLLM_API_KEY": "TT_MODEL_API_KEY"})
    assert "sesame" not in command + repr(launch)
    *arguments, inherited = evaluate_in_shells(command, TT_MODEL_API_KEY="sesame")
    assert "VLLM_API_KEY" in arguments
    assert inherited == "sesame"


def test_container_names_are_unique_per_organization_user_and_instance():
    cases = [("a-b/c", "p", None, 1), ("a/b-c", "p", None, 1), ("a/b-c", "p", None, 2), ("a/b-c", "p", "x", 1)]
    assert len({format_container_name(*case) for case in cases}) == len(cases)
