"""Finds a package's example request by its name."""

from collections.abc import Sequence

from ttmodel.engine.servers import ServerInstance
from ttmodel.errors import InferenceError, UsageError, format_suggestions
from ttmodel.manifest.examples import Example
from ttmodel.manifest.reference import Reference
from ttmodel.servers.versions import ServerVersions
from ttmodel.storage import LocalStorage
from ttmodel.utils.formatting import format_list


class ExampleFinder:
    """Looks up examples in the versions that servers run, and in the installed packages."""

    def __init__(self, *, storage: LocalStorage, versions: ServerVersions) -> None:
        self._storage = storage
        self._versions = versions

    def get_server_example(self, server: ServerInstance, name: str) -> Example:
        """Return the example `name` of the version that `server` runs."""
        return _get_example(self._versions.list_examples(server), name, f"{server.package_id} has")

    def get_installed_example(self, name: str, package_name: str | None) -> Example:
        """Return the example `name` of an installed package. `package_name` chooses among those that have one."""
        package_ids = self._storage.index.list_ids()
        if package_name:
            package_ids = list(filter(Reference(package_name).matches_id, package_ids)) or package_ids
        examples: list[Example] = []
        match_by_package_id = {}
        for package_id in package_ids:
            installed = self._versions.find_installed(package_id)
            for example in installed.current.manifest.extensions.examples if installed else ():
                examples.append(example)
                if example.name == name:
                    match_by_package_id[package_id] = example
        first_match = _get_example(examples, name, "The installed packages have")
        if any(match != first_match for match in match_by_package_id.values()):
            cause = f"Several packages have an example `{name}`: {format_list(match_by_package_id)}"
            raise UsageError(cause, "Choose one with --model.")
        return first_match

    def filter_servers(self, servers: Sequence[ServerInstance], name: str) -> list[ServerInstance]:
        """Return the `servers` that have the example `name`. Raises `InferenceError` if none has it."""
        offers = [(server, example) for server in servers for example in self._versions.list_examples(server)]
        _get_example([example for _, example in offers], name, "Your running servers have")
        return [server for server, example in offers if example.name == name]


def _get_example(examples: Sequence[Example], name: str, error_prefix: str) -> Example:
    for example in examples:
        if example.name == name:
            return example
    names = list(dict.fromkeys(example.name for example in examples))
    if not names:
        raise InferenceError(f"{error_prefix} no examples", "Write the request yourself, with a prompt or with --path.")
    fix = f"{format_suggestions(name, names)}The examples are: {format_list(names)}."
    raise InferenceError(f"{error_prefix} no example `{name}`", fix)
