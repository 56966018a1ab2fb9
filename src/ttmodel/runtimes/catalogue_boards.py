"""The devices that Tenstorrent's catalogue names, and the hosts that they fit."""

from dataclasses import dataclass

from ttmodel.launch.host_info import HostInfo


@dataclass(frozen=True)
class CatalogueDevice:
    """A hardware configuration for which the catalogue has entries."""

    name: str
    """The catalogue's key, in lower case."""
    arch: str
    chips: int
    hardware: str
    mesh: str
    card: str
    needs_card: bool = False
    """The entry relies on how this card wires its chips, so the same number of chips on other cards does not work."""

    def matches_card(self, host_info: HostInfo) -> bool:
        """Return whether the host has a card of this device's type."""
        return any(node.card.startswith(self.card) for node in host_info.get_nodes(self.arch))

    def can_run_on(self, host_info: HostInfo) -> bool:
        """Return whether the host has enough suitable chips. An old driver reports no card types, and passes."""
        are_cards_known = all(node.card for node in host_info.get_nodes(self.arch))
        if self.needs_card and are_cards_known and not self.matches_card(host_info):
            return False
        return self.chips <= host_info.count_chips(self.arch)


# The catalogue's other keys are for several hosts, or for a GPU that serves as a reference.
DEVICES = {
    device.name: device
    for device in (
        CatalogueDevice("n150", "wormhole_b0", 1, "n150", "N150", "n150"),
        CatalogueDevice("n300", "wormhole_b0", 2, "n300", "N300", "n300", needs_card=True),
        CatalogueDevice("n150x4", "wormhole_b0", 4, "n150x4", "N150x4", "n150"),
        CatalogueDevice("t3k", "wormhole_b0", 8, "n300x4", "T3K", "n300"),
        CatalogueDevice("galaxy_t3k", "wormhole_b0", 8, "galaxy-t3k", "T3K", "galaxy", needs_card=True),
        CatalogueDevice("galaxy", "wormhole_b0", 32, "galaxy", "TG", "galaxy"),
        CatalogueDevice("p100", "blackhole", 1, "p100", "P100", "p100"),
        CatalogueDevice("p150", "blackhole", 1, "p150", "P150", "p150"),
        CatalogueDevice("p300", "blackhole", 2, "p300", "P300", "p300", needs_card=True),
        CatalogueDevice("p150x4", "blackhole", 4, "p150x4", "P150x4", "p150"),
        CatalogueDevice("p300x2", "blackhole", 4, "p300x2", "P300x2", "p300"),
        CatalogueDevice("p150x8", "blackhole", 8, "p150x8", "P150x8", "p150"),
        CatalogueDevice("blackhole_galaxy", "blackhole", 32, "blackhole-galaxy", "BH-Galaxy", "galaxy"),
    )
}
