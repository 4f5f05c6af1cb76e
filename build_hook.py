"""Packs the flat scripts as one package, `mmslt`, by prefixing their imports of each other."""

import inspect
import re
import tempfile
from pathlib import Path
from typing import Any
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SCRIPTS = ["data", "demo", "describe", "evaluate", "finetune", "model", "pretrain", "translate"]


def prefixed(source: str, scripts: list[str]) -> str:
    return re.sub(rf"(?m)^(\s*from )(?=({'|'.join(scripts)}|support)[. ])", r"\1mmslt.", source)


# An editable install's __init__.py. It reads the checkout's files, and prefixes their imports on the way in.
EDITABLE = """
import importlib.machinery, os, re, sys
{prefixed}
class Loader(importlib.machinery.SourceFileLoader):
    def get_code(self, name):
        return compile(prefixed(self.get_source(name), {scripts!r}), self.path, "exec")

__path__ = [os.path.join({root!r}, "support", "..")]  # spelled so that it is no entry of sys.path
for folder in (__path__[0], os.path.join(__path__[0], "support")):
    sys.path_importer_cache[folder] = importlib.machinery.FileFinder(folder, (Loader, [".py"]))
"""


class Build(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.temporary = tempfile.TemporaryDirectory()  # removed when the build ends
        root, folder = Path(self.root), Path(self.temporary.name)
        if version == "editable":
            init = EDITABLE.format(prefixed=inspect.getsource(prefixed), scripts=SCRIPTS, root=self.root)
        else:
            init = '"""MMSLT, a gloss-free sign language translator."""\n'
            (folder / "support").mkdir()
            for file in [*(root / f"{name}.py" for name in SCRIPTS), *root.glob("support/*.*")]:
                (folder / file.relative_to(root)).write_text(prefixed(file.read_text("utf-8"), SCRIPTS), "utf-8")
        (folder / "__init__.py").write_text(init, "utf-8")
        build_data["force_include"][str(folder)] = "mmslt"
