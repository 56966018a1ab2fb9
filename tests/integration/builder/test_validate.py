import pytest
import yaml

from ttmodel.utils import resources

STARTER_DIRECTORY = resources.get_resource_directory("packages") / "smollm2-135m-cpu"


@pytest.mark.smoke
def test_every_file_is_validated_without_a_hub_or_an_engine(cli):
    cli.env |= {"HF_HUB_OFFLINE": "1", "DOCKER_HOST": f"unix://{cli.directory}/absent.sock"}
    text = (STARTER_DIRECTORY / "tt-model.yaml").read_text()
    (cli.cwd / "tt-model.yaml").write_text(text.replace("kind: vllm", "kind: vlm").replace("name: smol", "namee: smol"))

    result = cli.run_expecting_failure("validate", "absent.yaml", ".", STARTER_DIRECTORY)
    assert result.out.splitlines()[:2] == [
        "absent.yaml:1:1: cannot be read: No such file or directory",
        "tt-model.yaml:4:1: namee: is not a known key. Did you mean `name`?",
    ]
    assert result.out.endswith(f"{STARTER_DIRECTORY}/tt-model.yaml is valid\n")
    assert result.code == 1
    assert "3 problems in 2 of 3 recipes" in result.err

    (report,) = cli.run_expecting_failure("validate", "--json").json
    assert (report["file"], report["valid"]) == ("tt-model.yaml", False)
    assert [(problem["line"], problem["column"], problem["field"]) for problem in report["problems"]] == [
        (4, 1, "namee"),
        (5, 7, "kind"),
    ]


def test_a_mesh_unknown_to_the_plugin_is_only_a_warning(cli):
    text = (resources.get_resource_directory("packages") / "gpt-oss-120b-p150x4/tt-model.yaml").read_text()
    (cli.cwd / "tt-model.yaml").write_text(text.replace("mesh_device: P150x4", "mesh_device: QB2"))
    warning, report = cli.run("validate").out.splitlines()
    assert all(text in warning for text in ("serve.mesh_device: warning:", '"(2, 2)"', "P300x2"))
    assert report == "tt-model.yaml is valid"
    reports = cli.run("validate", ".", STARTER_DIRECTORY, "--json").json
    assert [(file_report["problems"], len(file_report["warnings"])) for file_report in reports] == [([], 1), ([], 0)]


def test_a_weights_placeholder_that_is_not_replaced_gets_a_warning(cli):
    recipe = yaml.safe_load((STARTER_DIRECTORY / "tt-model.yaml").read_text())
    recipe["serve"] |= {"args": ["--chat-template", "{weights}/chat.jinja"], "env": {"FOLDER": "{weights}"}}
    (cli.cwd / "tt-model.yaml").write_text(yaml.safe_dump(recipe))
    (report,) = cli.run("validate", "--json").json
    assert {"serve.args", "serve.env"} <= {warning["field"] for warning in report["warnings"]}
