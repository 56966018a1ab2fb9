import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from support import factories
from support.cluster import run_api_server
from support.hosts import make_hardware_edit
from support.manifests import make_http_server_edit

from ttmodel.builder.recipe.reader import parse_recipe
from ttmodel.errors import Error, UsageError
from ttmodel.export.formats import kubernetes
from ttmodel.export.formats.cluster import ClusterOptions
from ttmodel.export.formats.pod_plan import MAX_PLAN_LENGTH, make_plan
from ttmodel.launch.overrides import Overrides
from ttmodel.launch.vendors import DeviceOverrides, get_resource_requirements
from ttmodel.launch.workload import make_workload
from ttmodel.manifest.file import File

RECIPES = sorted(Path(__file__).parents[4].glob("packages/*/tt-model.yaml"))
SIDE_FILE = {"path": "/opt/vocabulary", "digest": "sha256:" + "2" * 64, "size": 3}


def create_workload(arch="cpu", hardware="cpu", kind="vllm", extensions=None, env=None, **overrides):
    document = factories.make_document(kind, env=env or {})
    make_hardware_edit(arch, hardware)(document)
    return factories.build_workload(document | {"extensions": extensions}, **overrides)


def render_yaml(workload, **cluster):
    return kubernetes.render_objects(
        workload, ClusterOptions(**cluster), factories.make_pod_contents(workload.manifest)
    )


def parse_objects(text):
    return {
        resource["kind"]: resource for resource in yaml.load_all(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    }


def render_pod_spec(workload, **cluster):
    return parse_objects(render_yaml(workload, **cluster))["Deployment"]["spec"]["template"]["spec"]


def expand_variables(text):
    """Expand `$(NAME)` and `$$` in `text` like the kubelet, assuming that every variable is set."""
    assert not re.search(r"(?<!\$)(\$\$)*\$[^\x00-\x7f]", text)
    return re.sub(r"\$\$|\$\([^)]*\)", lambda match: "$" if match[0] == "$$" else "FILLED IN", text)


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(factories.SPECIAL_CHARACTER_TEXTS)
def test_the_server_gets_the_exact_command_and_environment(text):
    workload = create_workload(env={"NOTE": text}, args=(text,))
    [server] = render_pod_spec(workload)["containers"]
    command = workload.get_server_command(kubernetes.PORT)
    assert "command" not in server
    assert tuple(map(expand_variables, server["args"][-len(command) :])) == command
    assert {variable["name"]: expand_variables(variable["value"]) for variable in server["env"]} == workload.env


def test_a_package_named_vllm_gets_no_variables_from_services():
    workload = replace(create_workload(), package="acme/vllm")
    assert render_pod_spec(workload)["enableServiceLinks"] is False
    assert parse_objects(render_yaml(workload))["Service"]["metadata"]["name"] != "vllm"


def test_names_are_dns_labels_unique_per_package_and_profile():
    workload = create_workload()
    packages = [
        "a/b.c",
        "a/b-c",
        "a/b_c",
        "x/b-c",
        "a/7b",
        "a/_",
        "oci://host:1/a/b-c",
        *(f"a/{'n' * 90}{suffix}" for suffix in "12"),
    ]
    profiles = [replace(workload.profile, name=name) for name in ("p", "P", "p q", "p+q", "p.")]
    names = [
        ClusterOptions().get_resource_name(replace(workload, package=package, profile=profile))
        for package in packages
        for profile in profiles
    ]
    assert len(set(names)) == len(names)
    for name in names:
        ClusterOptions(name=name).validate()


@pytest.mark.parametrize(
    "cluster",
    [
        *(ClusterOptions(name=name) for name in ("", "7b", "a.b", "a-", "a" * 53, "a\n")),
        ClusterOptions(namespace="Team"),
        ClusterOptions(secret="a..b"),
        ClusterOptions(storage_class="fast", volume_claim="mine"),
        ClusterOptions(devices=DeviceOverrides(board='p150" || true')),
        ClusterOptions(devices=DeviceOverrides(resource="chip")),
    ],
)
def test_options_that_are_invalid_in_kubernetes_are_rejected(cluster):
    with pytest.raises(UsageError):
        cluster.validate()


def test_secrets_are_named_and_only_the_fetcher_has_the_token():
    workload = create_workload(env={"HF_ENDPOINT": "https://elsewhere.example"}, secrets={"VLLM_API_KEY": "sesame"})
    assert "sesame" not in render_yaml(workload)
    spec = render_pod_spec(workload, secret="mine")
    [fetcher] = spec["initContainers"]
    [server] = spec["containers"]
    token = {"secretKeyRef": {"name": "mine", "key": "HF_TOKEN", "optional": True}}
    assert fetcher["env"] == [{"name": "HF_TOKEN", "valueFrom": token}]
    key = {"name": "VLLM_API_KEY", "valueFrom": {"secretKeyRef": {"name": "mine", "key": "VLLM_API_KEY"}}}
    assert [variable for variable in server["env"] if "valueFrom" in variable] == [key]


@pytest.mark.parametrize(
    ("arch", "hardware", "devices", "limits"),
    [
        ("cpu", "cpu", DeviceOverrides(), None),
        ("cuda", "gpux2", DeviceOverrides(), {"nvidia.com/gpu": 2}),
        ("gaudi2", "gaudi2x4", DeviceOverrides(hugepages_gib=8), {"habana.ai/gaudi": 4, "hugepages-2Mi": "8Gi"}),
        ("blackhole", "p150x4", DeviceOverrides(), {"hugepages-1Gi": "4Gi"}),
        ("wormhole_b0", "n300x4", DeviceOverrides(None, "tenstorrent.com/chip", 0), {"tenstorrent.com/chip": 4}),
    ],
)
def test_each_vendors_devices_are_requested_and_a_manifest_cannot_add_more(arch, hardware, devices, limits):
    [server] = render_pod_spec(create_workload(arch, hardware, env={"NVIDIA_VISIBLE_DEVICES": "all"}), devices=devices)[
        "containers"
    ]
    assert server["resources"].get("limits") == limits
    assert ("claims" in server["resources"]) == (arch == "blackhole")
    assert "VISIBLE" not in str(server["env"])


@pytest.mark.parametrize(
    ("hardware", "mesh", "chips", "board", "counts", "expected_selectors"),
    [
        ("p100a", "P100", 1, None, [1], ["p100"]),
        ("p150x4", "P150x4", 4, None, [4], ["p150"]),
        ("p150x4", "P150x4", 4, "p300", [2, 2], ["p300"]),
        ("p300x2", "P300x2", 4, None, [2, 2], ["p300"]),
        ("t3000", "T3K", 8, None, [4], ["n300"]),
        ("p150x32", "BH-Galaxy", 32, None, [32], ["galaxy-blackhole", "bh-galaxy"]),
        ("other", "(1, 2)", 2, None, [2], ["blackhole"]),
    ],
)
def test_tenstorrent_boards_are_claimed_whole(hardware, mesh, chips, board, counts, expected_selectors):
    profile = replace(create_workload().profile, hardware=hardware, mesh_device=mesh, chips=chips)
    claim = get_resource_requirements("blackhole", profile, DeviceOverrides(board)).claim
    requests = [request["exactly"] for request in claim["requests"]]
    assert [request["count"] for request in requests] == counts
    assert re.findall('== "(.*?)"', requests[0]["selectors"][0]["cel"]["expression"]) == expected_selectors
    assert len(claim.get("constraints", ())) == (len(counts) if expected_selectors == ["p300"] else 0)


@pytest.mark.parametrize(
    ("hardware", "mesh", "chips", "expected", "is_one_tray"),
    [
        ("other", "(1, 2)", 2, "wormhole_b0", False),
        ("galaxy", "(4, 8)", 32, "galaxy-wormhole", False),
        ("n150x32", "(4, 8)", 32, "galaxy-wormhole", False),
        ("galaxy-t3k", "T3K", 8, "galaxy-wormhole", True),
        ("n150x8", "T3K", 8, "galaxy-wormhole", True),
    ],
)
def test_wormhole_claims_use_the_drivers_names(hardware, mesh, chips, expected, is_one_tray):
    profile = replace(create_workload().profile, hardware=hardware, mesh_device=mesh, chips=chips)
    claim = get_resource_requirements("wormhole_b0", profile, DeviceOverrides()).claim
    [request] = (request["exactly"] for request in claim["requests"])
    assert request["count"] == chips
    assert f'== "{expected}"' in request["selectors"][0]["cel"]["expression"]
    assert ("constraints" in claim) == is_one_tray


def test_a_pod_has_a_runtime_class_only_on_request():
    assert render_pod_spec(create_workload("cuda", "gpu"), runtime_class="nvidia")["runtimeClassName"] == "nvidia"
    assert "runtimeClassName" not in render_pod_spec(create_workload("cuda", "gpu"))


def test_several_replicas_get_a_separate_shared_volume_claim():
    single_claim, shared_claim = (
        parse_objects(render_yaml(create_workload(), replicas=count))["PersistentVolumeClaim"] for count in (1, 2)
    )
    assert (single_claim["spec"]["accessModes"], shared_claim["spec"]["accessModes"]) == (
        ["ReadWriteOnce"],
        ["ReadWriteMany"],
    )
    assert single_claim["metadata"]["name"] != shared_claim["metadata"]["name"]
    assert "PersistentVolumeClaim" not in parse_objects(render_yaml(create_workload(), volume_claim="mine"))


@pytest.mark.parametrize(("count", "is_listed"), [(300, True), (5000, False)])
def test_a_listing_too_long_for_a_config_map_is_omitted(count, is_listed):
    workload = create_workload()
    [(ref, pin)] = factories.make_pod_contents(workload.manifest).weights
    files = tuple(File(f"model-{number}.safetensors", SIDE_FILE["digest"], 1 << 32) for number in range(count))
    plan = make_plan(
        workload, factories.make_pod_contents(workload.manifest, weights=((ref, replace(pin, files=files)),)), "chat"
    )
    assert bool(json.loads(plan)["weights"][0]["files"]) == is_listed


def make_sharded_contents(workload, count, **changes):
    [(ref, pin)] = factories.make_pod_contents(workload.manifest).weights
    files = (File.from_bytes(f"model-{number:05}-of-{count:05}.safetensors", b"%d" % number) for number in range(count))
    return factories.make_pod_contents(workload.manifest, weights=((ref, replace(pin, files=tuple(files))),), **changes)


@pytest.mark.parametrize("options", [{"policy_enforced": True}, {"packed_weights": ("models--lab--Tiny",)}])
def test_signed_or_packed_weights_must_be_listed_by_sha256(options):
    workload = create_workload()
    [repo] = json.loads(make_plan(workload, make_sharded_contents(workload, 3000, **options), "chat"))["weights"]
    assert repo["files"]
    assert "listing" not in repo
    with pytest.raises(Error, match="5,000 weights files"):
        make_plan(workload, make_sharded_contents(workload, 5000, **options), "chat")
    [(ref, pin)] = factories.make_pod_contents(workload.manifest).weights
    for files in (None, (File("config.json", "git-sha1:" + "1" * 40, 2),)):
        with pytest.raises(Error, match="by its sha256"):
            make_plan(
                workload,
                factories.make_pod_contents(workload.manifest, weights=((ref, replace(pin, files=files)),), **options),
                "a",
            )


def test_the_fetcher_gets_registry_credentials_only_for_packed_weights():
    workload = create_workload()
    for packed in ((), ("models--lab--Tiny",)):
        text = kubernetes.render_objects(
            workload, ClusterOptions(pull_secret="login"), make_sharded_contents(workload, 1, packed_weights=packed)
        )
        [fetcher] = parse_objects(text)["Deployment"]["spec"]["template"]["spec"]["initContainers"]
        assert ("REGISTRY_LOGINS" in str(fetcher["env"])) == bool(packed)


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    with run_api_server(tmp_path_factory.mktemp("kubernetes")) as kubectl:
        for level in ("restricted", "privileged"):
            metadata = {"name": level, "labels": {"pod-security.kubernetes.io/enforce": level}}
            apply_objects(kubectl, json.dumps({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}))
        yield kubectl


def apply_objects(kubectl, text, *options):
    result = kubectl("apply", "--validate=strict", "--warnings-as-errors", "-ojson", "-f-", *options, stdin=text)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


def submit_pod(kubectl, workload, **cluster):
    """Return the pod spec that the API server admits. Some rules apply to a pod but not to its template."""
    namespace = "privileged" if workload.manifest.arch.startswith("gaudi") else "restricted"
    stored = apply_objects(kubectl, render_yaml(workload, namespace=namespace, **cluster))["items"]
    [spec] = [resource["spec"]["template"]["spec"] for resource in stored if resource["kind"] == "Deployment"]
    pod_object = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "one", "namespace": namespace}, "spec": spec}
    return apply_objects(kubectl, json.dumps(pod_object), "--dry-run=server")["spec"]


@pytest.mark.slow
@pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.parent.name)
def test_a_real_api_server_accepts_every_profile_of_every_recipe(kubectl, path):
    recipe = parse_recipe(path.read_bytes(), str(path))
    manifest = recipe.manifest
    if recipe.inherits_command:  # `package` would take it from the image.
        manifest = replace(manifest, runtime={"command": ["python3", "server.py"]})
    pins = [pin for _, pin in factories.make_pod_contents(manifest).weights]
    for profile in manifest.profiles:
        workload = make_workload(f"acme/{manifest.name}", manifest, profile, pins, Overrides())
        [server] = submit_pod(kubectl, workload)["containers"]
        assert workload.env.items() <= {
            (variable["name"], expand_variables(variable.get("value", ""))) for variable in server["env"]
        }


@pytest.mark.slow
def test_a_real_api_server_accepts_all_options_and_updates_and_preserves_text(kubectl):
    texts = [
        factories.SPECIAL_CHARACTER_TEXT,
        "y",
        "No",
        "on",
        "1e3",
        "0o17",
        "1_000",
        "12:30",
        "2026-01-01",
        "~",
        "null",
        "<<",
        "=",
        "-",
    ]
    env = {f"NOTE.{number}": text for number, text in enumerate(texts)} | {"Y": "y"}
    extensions = {"side_files": [SIDE_FILE], "persistent": ["/var/recipes"]}
    for arch, hardware, cluster in [
        ("blackhole", "p150x4", {}),
        ("blackhole", "p150x4", {"devices": DeviceOverrides("p300"), "replicas": 3, "storage_class": "nfs"}),
        ("blackhole", "p150x4", {"devices": DeviceOverrides(None, "tenstorrent.com/chip", 0), "volume_claim": "mine"}),
        ("gaudi2", "gaudi2x4", {"devices": DeviceOverrides(hugepages_gib=8), "name": "n" * 52, "pull_secret": "login"}),
        ("cuda", "gpux2", {"replicas": 0, "secret": "a.b"}),
    ]:
        workload = create_workload(arch, hardware, "http-server", extensions, env, args=texts, secrets={"KEY": ""})
        [server] = submit_pod(kubectl, workload, **cluster)["containers"]
        assert list(map(expand_variables, server["args"][-len(texts) :])) == texts
        assert env.items() <= {
            (variable["name"], expand_variables(variable.get("value", ""))) for variable in server["env"]
        }

    misspelt = render_yaml(create_workload()).replace("enableServiceLinks", "enableServiceLink")
    assert "unknown field" in kubectl("apply", "--validate=strict", "-f-", stdin=misspelt).stderr


@pytest.mark.slow
def test_a_real_api_server_accepts_the_longest_plan(kubectl):
    workload = create_workload()
    contents = make_sharded_contents(workload, 3200, policy_enforced=True)
    assert len(make_plan(workload, contents, "chat")) > 0.9 * MAX_PLAN_LENGTH
    apply_objects(
        kubectl, kubernetes.render_objects(workload, ClusterOptions(name="long", namespace="restricted"), contents)
    )


def create_custom_workload(*args, **options):
    document = factories.make_document("http-server")
    make_http_server_edit(*args, **options)(document)
    return factories.build_workload(document)


def test_a_pod_uses_the_fixed_port_and_health_path():
    spec = render_pod_spec(create_custom_workload(port=80, health="/ready"))
    (server,) = spec["containers"]
    assert server["ports"] == [{"name": "http", "containerPort": 80}]
    assert server["readinessProbe"]["httpGet"] == server["startupProbe"]["httpGet"] == {"path": "/ready", "port": 80}
    assert "80/ready" in server["args"]
    assert server["args"][-1] == "--port=80"
    assert spec["securityContext"]["sysctls"] == [{"name": "net.ipv4.ip_unprivileged_port_start", "value": "80"}]


def test_an_authenticated_health_path_is_probed_by_the_helper():
    workload = create_workload(extensions={"version": 2, "health": "/v1/models"}, secrets={"VLLM_API_KEY": ""})
    assert render_pod_spec(workload)["containers"][0]["readinessProbe"]["exec"]["command"][-1] == "8000/v1/models"


@pytest.mark.parametrize(("runtime", "probe"), [({}, "httpGet"), ({"ready_line": "up"}, "tcpSocket")])
def test_a_server_with_nothing_to_fetch_needs_no_python(runtime, probe):
    workload = create_custom_workload(runtime, weights=False, replace_entrypoint=True)
    spec = render_pod_spec(workload)
    (server,) = spec["containers"]
    assert "python" not in render_yaml(workload)
    assert "initContainers" not in spec
    assert server["command"] == ["http-server"]
    assert probe in server["readinessProbe"]
    assert {mount["name"] for mount in server["volumeMounts"]} == {volume["name"] for volume in spec["volumes"]}
