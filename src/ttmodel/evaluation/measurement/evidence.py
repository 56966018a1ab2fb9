"""The evidence directory of a qualification."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ttmodel.cards import result_tables as tables
from ttmodel.cards.result_markdown import escape_markdown, render_result_table
from ttmodel.errors import ConflictError, StorageError
from ttmodel.evaluation.measurement.checksums import CHECKSUMS_FILE, with_checksums
from ttmodel.evaluation.measurement.results import Result, render_identity, render_json
from ttmodel.inference.client import InferenceRequest
from ttmodel.inference.replies import Reply
from ttmodel.utils.filesystem import write_atomically

EVIDENCE_FILES = ("report.json", "report.md", "identities.json", "exchanges.jsonl", "server.log", CHECKSUMS_FILE)
MAX_REPLY_LENGTH = 200_000


def serialize_exchange(check: str, call: InferenceRequest, reply: Reply) -> dict[str, Any]:
    """Return the record of one request and its reply. A long reply, such as an image or audio, is truncated."""
    document = reply.document
    text = document if isinstance(document, str) else json.dumps(document)
    if len(text) > MAX_REPLY_LENGTH:
        document = f"{text[:MAX_REPLY_LENGTH]}[{len(text) - MAX_REPLY_LENGTH} characters omitted]"
    return {
        "check": check,
        "path": call.path,
        "request": call.body and json.loads(call.body),
        "status": reply.status,
        "error": reply.error,
        "reply": reply.events or document,
    }


def render_evidence_files(
    report: Result, host_states: Mapping[str, Any], exchanges: Iterable[Mapping[str, Any]], log: Iterable[str]
) -> dict[str, bytes]:
    """Return the files of the evidence directory, by name. The caller must redact all the arguments first."""
    identities = {key: report[key] for key in ("format", "package", "model", "host")} | {"host_state": host_states}
    texts = {
        "report.json": render_json(report),
        "report.md": render_markdown(report),
        "identities.json": render_json(identities),
        "exchanges.jsonl": "".join(json.dumps(record) + "\n" for record in exchanges),
        "server.log": "".join(line + "\n" for line in log),
    }
    files = {name: text.encode(errors="replace") for name, text in texts.items()}
    return with_checksums(files)


def render_markdown(report: Result) -> str:
    """Return the qualification `report` as Markdown."""
    blocks = [
        f"# {'Qualified' if report['qualified'] else 'Not qualified'}",
        render_identity(report),
        render_result_table(tables.build_checks_table(report["checks"])),
        *map(escape_markdown, tables.describe_not_required_checks(report)),
    ]
    if report["scores"]:
        blocks += ["## Task scores", escape_markdown(tables.format_scores_caption(report["scores"]))]
        blocks.append(render_result_table(tables.build_scores_table(report["scores"]["tasks"])))
    return "\n\n".join(blocks) + "\n"


def check_output_directory(directory: Path) -> None:
    """Raise unless `directory` is writable, and is empty or contains only previous evidence."""
    existing_ancestor = next(path for path in (directory, *directory.absolute().parents) if os.path.lexists(path))
    if not existing_ancestor.is_dir() or not os.access(existing_ancestor, os.W_OK | os.X_OK):
        raise StorageError(f"{existing_ancestor} is not a directory that you can write to", "Give another --out.")
    names = {path.name for path in directory.iterdir()} if directory.exists() else set()
    if names and (CHECKSUMS_FILE not in names or names - set(EVIDENCE_FILES)):
        raise ConflictError(
            f"{directory} contains files that `qualify` did not write", "Give --out a new or empty directory."
        )


def write_files(directory: Path, files: Mapping[str, bytes]) -> None:
    """Write each of `files` atomically into `directory`."""
    for name, data in files.items():
        write_atomically(directory / name, data)
