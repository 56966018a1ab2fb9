"""Loads all that a long-running process needs later, so that it survives an upgrade or a move of its environment."""

import importlib
import sys
from types import LazyImportType

from ttmodel.errors import suppress_and_log
from ttmodel.utils import resources

_DEFERRED_MODULES = (
    "encodings.idna",
    "encodings.utf_8_sig",
    "encodings.utf_16",
    "encodings.utf_16_be",
    "encodings.utf_16_le",
    "encodings.unicode_escape",
    "encodings.ascii",
    "encodings.latin_1",
)
"""The modules that libraries import inside functions."""
_UNUSED_MODULES = (
    "ttmodel.builder",
    "ttmodel.diagnostics",
    "ttmodel.evaluation",
    "ttmodel.export",
    "ttmodel.engine.builder",
    "ttmodel.hub.writer",
    "ttmodel.publishing",
)
"""Supervision builds, uploads and evaluates nothing. The Hub writer alone would add 5 MB to the gateway."""
_REQUIRED_MODULES = ("ttmodel.builder.staging_records",)
"""The exceptions to `_UNUSED_MODULES`, which the construction of the resolver needs."""


def preload_program() -> None:
    """Import every deferred module that supervision may need, and read the bundled files that a startup needs."""
    for module_name in (*_DEFERRED_MODULES, *_REQUIRED_MODULES):
        importlib.import_module(module_name)
    _resolve_lazy_imports()
    resources.preload_files()


def _resolve_lazy_imports() -> None:
    """Run the `lazy import` statements of all loaded modules, and of the modules that those load.

    `sys.set_lazy_imports_filter` does not affect the statements that have already run, as in `up --foreground`.
    """
    visited_names = {"ttmodel"}  # Its lazy imports are the public API.
    while True:
        pending_names = sys.modules.keys() - visited_names
        if not pending_names:
            return
        visited_names |= pending_names
        for module_name in pending_names:
            _resolve_module_imports(sys.modules.get(module_name))


def _resolve_module_imports(module: object) -> None:
    for name, value in list(getattr(module, "__dict__", {}).items()):
        if type(value) is LazyImportType and not _is_unused_import(repr(value)):
            with suppress_and_log(ImportError):  # The standard library has optional modules.
                getattr(module, name)


def _is_unused_import(representation: str) -> bool:
    """A lazy import shows its source only in its `representation`, which is like `<lazy_import 'module.name'>`."""
    return any(f"'{module_name}." in representation for module_name in _UNUSED_MODULES)
