"""Builds the starter packages that a stack names, which have no version until they are built."""

from collections.abc import Iterable

from ttmodel.packages.targets import STARTER_IDS, NameTarget
from ttmodel.stacks.stack_file import StackFile
lazy from ttmodel.packages.lookup import PackageLookup
lazy from ttmodel.packages.puller import PackagePuller
lazy from ttmodel.storage import LocalStorage


class StarterInstaller:
    """Finds and installs the starters of a stack file that are not installed yet."""

    def __init__(self, *, lookup: PackageLookup, puller: PackagePuller, storage: LocalStorage) -> None:
        self._lookup = lookup
        self._puller = puller
        self._storage = storage

    def find_missing(self, stack_file: StackFile) -> dict[str, str]:
        """Return the id of each missing starter, by the name of the model that uses it."""
        starter_ids = {}
        for model in stack_file.stack.models.values():
            if model.package not in STARTER_IDS and model.package not in STARTER_IDS.values():
                continue
            starter_id = self._lookup.get_starter_id(stack_file.get_target(model))
            if starter_id and not self._storage.index.get_if_valid(starter_id):
                starter_ids[model.name] = starter_id
        return starter_ids

    def install(self, starter_ids: Iterable[str]) -> None:
        """Build and install each starter once, without its weights."""
        for starter_id in sorted(set(starter_ids)):
            self._puller.pull(NameTarget.from_id(starter_id), with_weights=False)
