"""Imports the probe's modules from their text, inside a scheduler. This file alone is run with `exec`."""

from __future__ import annotations

import importlib
import importlib.abc
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from typing import Any


class _TextImporter(importlib.abc.MetaPathFinder, importlib.abc.ExecutionLoader):
    """Serves one package. `sources` has the text of each of its modules, by the module's own name."""

    def __init__(self, package: str, sources: Mapping[str, str]) -> None:
        self._package = package
        self._sources = {f"{package}.{module}": text for module, text in sources.items()} | {package: ""}

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if fullname not in self._sources:
            return None
        return ModuleSpec(fullname, self, is_package=fullname == self._package)

    def get_source(self, fullname: str) -> str:
        return self._sources[fullname]

    def get_filename(self, fullname: str) -> str:
        return fullname.replace(".", "/") + ".py"


def load(scheduler: Any, name: str, sources: Mapping[str, str]) -> None:
    """Installs this version of the probe, unless it is there and intact. It takes its modules with it when it stops."""
    if name in scheduler.plugins and scheduler.plugins[name].is_intact():
        return
    package = name.replace("-", "_")

    def imported() -> dict[str, Any]:
        return {key: module for key, module in list(sys.modules.items()) if key.partition(".")[0] == package}

    def unload(modules: Mapping[str, Any]) -> None:
        for key, module in modules.items():
            if sys.modules.get(key) is module:  # or else a new probe of this version has imported it again
                del sys.modules[key]

    unload(imported())
    importer = _TextImporter(package, sources)
    sys.meta_path.append(importer)
    try:
        plugin = importlib.import_module(f"{package}.plugin")
        own_modules = imported()
        plugin.install(scheduler, name, lambda: unload(own_modules))
    except BaseException:
        unload(imported())
        raise
    finally:
        sys.meta_path.remove(importer)
