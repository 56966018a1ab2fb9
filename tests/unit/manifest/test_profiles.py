import pytest
from support.factories import make_document, parse_document

from ttmodel.errors import Error
from ttmodel.manifest.hardware import Hardware, parse_hardware, parse_mesh_shape
from ttmodel.manifest.model import WeightsRef
from ttmodel.manifest.profiles import merge_settings


@pytest.mark.parametrize(
    ("base", "override", "expected"),
    [
        ({"a": {"x": 1, "y": {"z": 2}}}, {"a": {"y": {"w": 3}}}, {"a": {"x": 1, "y": {"z": 2, "w": 3}}}),
        ({"a": [1, 2]}, {"a": [3]}, {"a": [3]}),
        ({"a": 1, "b": [1], "c": {"d": 1}}, {"a": None, "b": [], "c": {}}, {"a": 1, "b": [1], "c": {"d": 1}}),
        ({"a": 1, "b": True, "c": "x"}, {"a": 0, "b": False, "c": ""}, {"a": 0, "b": False, "c": ""}),
    ],
)
def test_maps_merge_other_values_replace_and_empty_values_inherit(base, override, expected):
    assert merge_settings(base, override) == expected


def test_a_profile_is_found_by_name_and_else_by_its_hardware():
    document = make_document()
    for profile, name in zip(document["container"]["serve_profiles"], ("chat", "batch", "p150x4"), strict=True):
        profile["name"] = name
    manifest = parse_document(document)
    assert [manifest.get_profile(requested).name for requested in (None, "chat", "P150X2")] == [
        "p150x4",
        "chat",
        "batch",
    ]
    with pytest.raises(Error, match="Did you mean `batch`"):
        manifest.get_profile("bach")
    document["container"]["serve_profiles"][0]["hardware"] = "p150x2"
    with pytest.raises(Error, match="Several profiles run on p150x2: chat, batch"):
        parse_document(document).get_profile("p150x2")


@pytest.mark.parametrize(
    ("label", "hardware"),
    [
        ("p100a", Hardware("blackhole", 1)),
        ("P300", Hardware("blackhole", 2)),
        ("p300cx2", Hardware("blackhole", 4)),
        ("n300x4", Hardware("wormhole_b0", 8)),
        ("gaudi2x4", Hardware("gaudi2", 4)),
        ("gpu", Hardware("cuda", 1)),
        ("cpu", Hardware("cpu", 0)),
        ("p150x0", None),
        ("p150x", None),
    ],
)
def test_hardware_labels(label, hardware):
    assert parse_hardware(label) == hardware


def test_mesh_names_and_literals():
    assert [parse_mesh_shape(name) for name in ("QB2", "(1,8)", "(4, 8)", "p150")] == [(2, 2), (1, 8), (4, 8), None]


def test_weights_patterns_select_what_the_library_selects():
    from huggingface_hub.utils import filter_repo_objects

    files = ["a.json", "A.JSON", "original/a.json", "original/x/y.bin", "metal/z", "model.safetensors"]
    for allow, ignore in [(None, ("original/*",)), (("*.json",), ("original/",)), (("metal/", "m?del*"), ())]:
        selected = [path for path in files if WeightsRef("a/b", None, "model", allow, ignore).includes_path(path)]
        assert selected == list(filter_repo_objects(files, allow_patterns=allow, ignore_patterns=ignore))
