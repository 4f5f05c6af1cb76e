"""Builds the wheel: the scripts, support/ and tools/, as plain Python in one package, `mmslt`."""

import runpy
import shutil
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class PackageHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.copy = tempfile.TemporaryDirectory()
        if version == "editable":  # which only points to package/editable/mmslt
            return

        root = Path(self.root)
        package = Path(self.copy.name)
        no_caches = shutil.ignore_patterns("__pycache__")
        for folder in ("support", "tools"):
            shutil.copytree(root / folder, package / folder, ignore=no_caches)
        for script in root.glob("*.py"):
            shutil.copy(script, package)

        with_prefix = runpy.run_path(str(root / "package/editable/mmslt/prefix.py"))["with_prefix"]
        for file in package.rglob("*.py"):
            file.write_text(with_prefix(file.read_text("utf-8")), "utf-8")

        (package / "__init__.py").write_text('"""MMSLT, a sign language translator."""\n')
        build_data["force_include"][str(package)] = "mmslt"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.copy.cleanup()
