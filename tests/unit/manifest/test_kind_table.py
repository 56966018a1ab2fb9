from ttmodel.manifest.kinds import KINDS
from ttmodel.manifest.measurements import LAUNCH_KEYS
from ttmodel.validation import schema


def test_the_schemas_list_the_kinds_of_the_table():
    assert sorted(schema.load_schema("manifest")["$defs"]["kind"]["enum"]) == sorted(KINDS)
    assert schema.load_schema("recipe")["properties"]["kind"]["$ref"] == "manifest.schema.json#/$defs/kind"


def test_the_recipe_schema_lists_the_runtime_keys_of_the_table():
    keys = {key for kind in KINDS.values() for key in (*kind.launch_keys, *kind.optional_keys, *kind.install_keys)}
    assert set(schema.load_schema("recipe")["properties"]["runtime"]["properties"]) == keys | {"lock"}


def test_a_change_to_a_launch_key_makes_results_stale():
    keys = {key for kind in KINDS.values() for key in (*kind.launch_keys, *kind.optional_keys)}
    assert keys - {"ready_line"} == set(LAUNCH_KEYS)
