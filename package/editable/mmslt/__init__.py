"""The package `mmslt` of `pip install -e`, which runs the checkout's own files.

A wheel does not have this file: its copies of the scripts get their prefix when it is built. The
checkout's files must stay as they are, so here they get it as they are imported.
"""

import sys
from importlib.machinery import FileFinder, SourceFileLoader
from pathlib import Path
from types import CodeType

from .prefix import with_prefix

CHECKOUT = Path(__file__).resolve().parents[3]


class PrefixingLoader(SourceFileLoader):
    def get_code(self, name: str) -> CodeType:
        return compile(with_prefix(self.get_source(name) or ""), self.path, "exec")


# Python picks a folder's loader by the spelling of its path. `top` is the checkout under another
# spelling than any in sys.path, so the scripts can still be imported there without the prefix.
top = CHECKOUT / "support" / ".."
__path__ = [str(top)]

support_folders = [file.parent for file in top.glob("support/**/__init__.py")]
for folder in [top, top / "tools", *support_folders]:
    sys.path_importer_cache[str(folder)] = FileFinder(str(folder), (PrefixingLoader, [".py"]))
