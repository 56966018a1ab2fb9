from ttmodel.cli import output
from ttmodel.cli.options import Json
from ttmodel.cli.session import open_client
from ttmodel.errors import IncompatibleHostError
from ttmodel.utils.formatting import format_list
lazy from ttmodel.diagnostics.report import DeviceReport, DoctorReport

STATE_SYMBOLS = {"ok": "✓", "warning": "!", "problem": "✗"}
BOARD_HEADING = ("DEVICE", "ARCH", "CARD", "CHIPS", "BOARD", "FIRMWARE", "HELD BY")
GPU_HEADING = ("DEVICE", "ARCH", "CARD", "MEMORY", "PCI ADDRESS", "UUID", "HELD BY")


def run_doctor(as_json: Json = False) -> None:
    """Check the engine, devices, disks, caches and the Hub. Exit with 1 if there is a problem."""
    with open_client() as client:
        report = client.services.doctor.run_checks()
    if as_json:
        output.print_json(report)
    else:
        _print_report(report)
    problems = [check for check in report.checks if check.state == "problem"]
    if problems:
        names = dict.fromkeys(check.name for check in problems)
        raise IncompatibleHostError(f"This host is not ready to serve: {format_list(names)}", str(problems[0].fix))


def _print_report(report: DoctorReport) -> None:
    rows = []
    for check in report.checks:
        rows.append((f"{STATE_SYMBOLS[check.state]} {check.name}", check.detail))
        if check.fix:
            rows.append(("", f"fix: {check.fix}"))
    output.print_pairs(rows)
    _print_devices(BOARD_HEADING, [_format_board(device) for device in report.devices if device.arch != "cuda"])
    _print_devices(GPU_HEADING, [_format_gpu(device) for device in report.devices if device.arch == "cuda"])


def _print_devices(heading: tuple[str, ...], rows: list[tuple[object, ...]]) -> None:
    if rows:
        output.print_lines("")
        output.print_table([heading, *rows])


def _format_gpu(device: DeviceReport) -> tuple[object, ...]:
    """Return the table row of a GPU. Its memory is in MiB, as nvidia-smi shows it."""
    memory = f"{device.memory_bytes >> 20} MiB" if device.memory_bytes else None
    users = format_list(device.holders) or "free"
    return device.id, device.arch, device.card or None, memory, device.pci_address, device.uuid, users


def _format_board(device: DeviceReport) -> tuple[object, ...]:
    users = format_list(device.holders) or "free"
    return device.id, device.arch, device.card or None, device.chips, device.board or None, device.firmware, users
