from ttmodel.cli import output
from ttmodel.cli.options import Json, Target
from ttmodel.cli.session import open_client
from ttmodel.cli.summaries import print_profiles

_JSON_FIELDS = ("name", "description", "hardware", "chips", "mesh_device", "max_model_len", "max_num_seqs")


def run_profiles(target: Target = None, as_json: Json = False) -> None:
    """List a package's serving profiles, and show which of them fit this host."""
    with open_client() as client:
        package = client.services.package_inspector.inspect(client.parse_target(target))
    manifest = package.manifest
    if not as_json:
        print_profiles(manifest, package.runnable_profiles)
        return
    documents = []
    for profile in manifest.profiles:
        document = {field: getattr(profile, field) for field in _JSON_FIELDS}
        document["default"] = profile == manifest.default_profile
        document["fits"] = profile.name in package.runnable_profiles
        documents.append(document)
    output.print_json(documents)
