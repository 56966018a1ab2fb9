import json
import shlex

import pytest
from support import factories, tools
from support.catalogues import MODEL, apply_template, choose_catalogue_entry, make_entry, make_host_info

from ttmodel.errors import Error
from ttmodel.launch.scheduling import choose_profile
from ttmodel.launch.vllm import unwrap_command
from ttmodel.runtimes.base_runtime import make_base_runtime_template
from ttmodel.runtimes.catalogue import choose_entry, parse_catalogue
from ttmodel.runtimes.catalogue_boards import DEVICES
from ttmodel.runtimes.model import PlainModel
from ttmodel.runtimes.template import ImageSettings

QUIETBOX = make_host_info("p300c", 4)
ONE_CHIP = make_host_info("p150a", 1)
IMAGE = ImageSettings(("start",), {"TT_METAL_HOME": "/srv/tt-metal"})


def test_largest_fitting_entry_selects_the_image_and_its_entries_become_profiles():
    devices = {
        "P150": make_entry(),
        "P300": make_entry(release="0.19.0"),
        "P300X2": make_entry("tuned", default=False) | make_entry(),
        "P150X8": make_entry(),
        "T3K": make_entry(),
        "DUAL_GALAXY": make_entry(),
    }
    entry = choose_catalogue_entry(devices, QUIETBOX, "LAB/tiny")
    assert (entry.image, entry.weights_repo, entry.revision) == ("registry.example/vllm:0.18.0", MODEL, None)
    manifest = factories.parse_document(apply_template(entry.make_template(IMAGE)))
    assert {profile.name: profile.chips for profile in manifest.profiles} == {
        "p300x2": 4,
        "p300x2-tuned": 4,
        "p150x8": 8,
        "p150": 1,
    }
    assert manifest.default_profile.args == ("--tt-device", "p300x2", "--impl", "plain")
    assert choose_catalogue_entry(devices, make_host_info("p300a", 2)).image == "registry.example/vllm:0.19.0"


@pytest.mark.parametrize(
    ("keys", "host", "device"),
    [
        (("P150X4", "P300X2"), QUIETBOX, "p300x2"),
        (("P300X2", "P150X4"), make_host_info("p150a", 4), "p150x4"),
        (("P300X2", "P150"), make_host_info("p150a", 4), "p300x2"),
        (("P300", "P150"), make_host_info("p150a", 2), "p150"),
        (("GALAXY_T3K", "N300"), make_host_info("n300", 4), "n300"),
        (("T3K", "GALAXY_T3K"), make_host_info("galaxy-wormhole", 32), "galaxy_t3k"),
    ],
)
def test_the_hosts_cards_decide_between_entries(keys, host, device):
    assert choose_catalogue_entry({key: make_entry() for key in keys}, host).device.name == device


def test_model_without_an_entry_for_these_boards_returns_none():
    assert choose_catalogue_entry({"P150": make_entry()}, ONE_CHIP, "lab/Other") is None
    assert choose_catalogue_entry({"P300X2": make_entry(), "N150": make_entry(release="0.2.0")}, ONE_CHIP) is None


def test_unsupported_entry_is_rejected_only_if_no_other_fits():
    outdated_entry = make_entry(release="0.9.0")
    assert choose_catalogue_entry({"P300X2": outdated_entry, "P150": make_entry()}, QUIETBOX).device.name == "p150"
    with pytest.raises(Error, match=r"release 0\.9\.0, whose launch contract is too old"):
        choose_catalogue_entry({"P150": outdated_entry, "P300X2": make_entry()}, ONE_CHIP)
    for engine in ("media", "forge"):
        with pytest.raises(Error, match=f"as a {engine} server"):
            choose_catalogue_entry({"P150": make_entry()}, ONE_CHIP, engine=engine)


def test_launch_has_pinned_weights_parsers_and_image_paths():
    requirements = {"kmd": {"specifier": ">=2.5.0", "mode": "STRICT"}}
    entry = choose_catalogue_entry(
        {"P150": make_entry(arguments={"revision": "b" * 40}, system_requirements=requirements)}, ONE_CHIP
    )
    workload = factories.build_workload(apply_template(entry.make_template(IMAGE)))
    assert (entry.revision, workload.manifest.extensions.min_driver_version) == ("b" * 40, "2.5.0")
    assert list(workload.get_server_command(9)) == shlex.split(
        f"start --model {MODEL} --served-model-name {MODEL} --revision {factories.COMMIT} "
        f"--tokenizer-revision {factories.COMMIT} --max-model-len 8192 --max-num-seqs 16 --enable-auto-tool-choice "
        "--tool-call-parser hermes --reasoning-parser deep_1 --shutdown-timeout 100 --allowed-origins [] "
        "--tt-device p150 --impl plain "
        "--service-port 9"
    )
    assert unwrap_command(workload.get_container_command(9)[1:], "start") == workload.get_server_command(9)
    assert workload.env["MODEL_WEIGHTS_DIR"] == f"/hf/hub/models--lab--Tiny/snapshots/{factories.COMMIT}"
    assert workload.env["TT_MESH_GRAPH_DESC_PATH"].startswith("/srv/tt-metal/tt_metal/")
    assert workload.manifest.prebuilt.reset == "/srv/tt-smi/.venv/bin/tt-smi"


def test_fine_tune_keeps_the_catalogue_id_of_its_base_runtime():
    base_manifest = factories.parse_document(
        apply_template(choose_catalogue_entry({"P150": make_entry()}, ONE_CHIP).make_template(IMAGE))
    )
    tuned = PlainModel("me/Tuned", "me/Tuned", "c" * 40, (), None, False, {})
    assert (
        factories.parse_document(
            apply_template(make_base_runtime_template(base_manifest, None, tuned))
        ).prebuilt.catalogue_id
        == MODEL
    )


def test_entries_and_images_cannot_change_mounts_or_device_access():
    env = {"NVIDIA_VISIBLE_DEVICES": "all", "MESH_DEVICE": "(4, 8)", "CACHE_ROOT": "/dev/shm"}
    entry = choose_catalogue_entry({"P150": make_entry(env_vars=env, arguments={"trust_remote_code": True})}, ONE_CHIP)
    template = entry.make_template(ImageSettings(env={"CACHE_ROOT": "/hf/../proc", "TT_METAL_HOME": "relative"}))
    assert template == choose_catalogue_entry({"P150": make_entry()}, ONE_CHIP).make_template(ImageSettings())


@pytest.mark.parametrize(
    "fields",
    [
        {"docker_image": "--privileged"},
        {"hf_weights_repo": "../../etc"},
        {"impl": {"impl_name": "--no-auth"}},
        {"impl": None},
        {"version": 11},
        {"metadata": {"tool_call_parser_name": ["a"]}},
        {"arguments": {"revision": "../main"}},
    ],
)
def test_invalid_entry_is_reported(fields):
    with pytest.raises(Error, match=r"specs\.json: the entry of lab/Tiny for p150 has an invalid"):
        choose_catalogue_entry({"P150": make_entry(**fields)}, ONE_CHIP)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"<html>", "not valid JSON"),
        (b"[]", "not a catalogue"),
        (b'{"schema_version": "1.0.0", "model_specs": {}}', "reads only 0.x"),
        (b'{"model_specs": {"lab/Tiny": {"P150": []}}}', "must be maps"),
    ],
)
def test_invalid_catalogue_is_rejected(data, cause):
    with pytest.raises(Error, match=cause):
        choose_entry(parse_catalogue(data, "specs.json"), MODEL, ONE_CHIP)


@pytest.mark.slow
def test_every_real_catalogue_entry_yields_a_valid_manifest_or_an_error():
    (file,) = tools.install_tt().parents[1].glob("lib/*/site-packages/tenstorrent/modelhub/release_model_spec.json")
    full_catalogue = parse_catalogue(file.read_bytes(), file.name)
    entries = [
        (model, key, {model: {key: {engine: {name: fields}}}})
        for model, devices in full_catalogue.models.items()
        for key, engines in devices.items()
        for engine, implementations in engines.items()
        for name, fields in implementations.items()
    ]

    def classify_entry(catalogue, model, host):
        try:
            entry = choose_entry(catalogue, model, host)
        except Error as error:
            assert model in error.cause
            assert error.fix
            return next(keyword for keyword in ("media", "forge", "too old") if keyword in error.cause)
        if not entry:
            return "not for one host"
        document = apply_template(entry.make_template(ImageSettings()))
        assert choose_profile(factories.parse_document(document), host, None)[1] is None
        for profile in factories.parse_document(document).profiles:
            assert "--tt-device" in factories.build_workload(document, profile.name).get_server_command(9)
        return "valid"

    outcomes = []
    for model, key, models in entries:
        device = DEVICES.get(key.lower(), DEVICES["galaxy"])
        card = "galaxy-blackhole" if device.name == "blackhole_galaxy" else device.card
        host = make_host_info(card, device.chips // 2 if card == "n300" else device.chips)
        single_catalogue = parse_catalogue(json.dumps({"model_specs": models}).encode(), file.name)
        outcomes.append(classify_entry(single_catalogue, model, host))
        assert classify_entry(full_catalogue, model, host) == "valid" or outcomes[-1] != "valid"
    counts = {classify_entry: outcomes.count(classify_entry) for classify_entry in outcomes}
    assert counts == {"valid": 35, "too old": 60, "media": 54, "forge": 16, "not for one host": 4}
