"""`tt-model df`."""

from collections import Counter
from collections.abc import Sequence

from ttmodel.cli import output
from ttmodel.cli.options import Json
from ttmodel.cli.session import open_client
from ttmodel.cli.summaries import FREED_KINDS
from ttmodel.utils.formatting import format_size
lazy from ttmodel.packages.disk_usage import DiskUsage

HINTS_BY_STATE = {
    "previous": "To free previous versions: tt-model rm NAME --previous",
    "unused": "To free what is unused: tt-model cache prune",
}


def run_df(as_json: Json = False) -> None:
    """Show the disk space that each package takes, with its previous version and caches. Shared files count once."""
    with open_client() as client:
        usage = client.services.disk_usage_analyzer.measure()
    if as_json:
        output.print_json(usage)
    elif usage.items:
        _print_table(usage)
        _print_hints(usage)
    else:
        output.print_lines("No package, cache or download takes any space.")


def _print_table(usage: DiskUsage) -> None:
    sizes_by_row: dict[tuple[str | None, str], Counter[str]] = {}
    total_sizes: Counter[str] = Counter()
    for item in usage.items:
        sizes_by_row.setdefault((item.package, item.state), Counter())[item.kind] += item.bytes
        total_sizes[item.kind] += item.bytes
    sizes_by_row["Total", ""] = total_sizes
    kinds = (*FREED_KINDS, "data") if "data" in total_sizes else FREED_KINDS
    rows: list[Sequence[object]] = [("PACKAGE", "STATE", *map(str.upper, kinds), "TOTAL")]
    for (package_id, state), sizes in sizes_by_row.items():
        cells = {kind: format_size(sizes[kind]) if sizes[kind] else None for kind in kinds}
        if not usage.images_counted:
            cells["images"] = "?"
        rows.append((package_id, state, *cells.values(), format_size(sizes.total())))
    output.print_table(rows)


def _print_hints(usage: DiskUsage) -> None:
    hints = []
    for state, hint in HINTS_BY_STATE.items():
        kinds = {item.kind for item in usage.items if item.state == state and item.bytes}
        if "weights" in kinds:
            hints.append(f"{hint} --include-weights")
        elif kinds:
            hints.append(hint)
    if hints:
        output.print_lines("")
        output.print_text(*hints)
