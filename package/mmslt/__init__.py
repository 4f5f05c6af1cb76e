"""The flat scripts as one package, `mmslt`. Their imports of each other get that prefix as they are loaded."""

import re
import sys
from importlib.machinery import FileFinder, SourceFileLoader
from pathlib import Path
from types import CodeType

OWN = r"(?m)^(\s*from )(?=(data|demo|describe|evaluate|finetune|model|pretrain|support|translate)[. ])"
HERE = Path(__file__).parent  # a wheel has the scripts here, and an editable install at the top of the checkout


class Loader(SourceFileLoader):
    def get_code(self, name: str) -> CodeType:
        return compile(re.sub(OWN, r"\1mmslt.", self.get_source(name) or ""), self.path, "exec")


__path__ = [str((HERE if (HERE / "model.py").exists() else HERE.parents[1]) / "support" / "..")]  # so not in sys.path
for folder in (__path__[0], str(Path(__path__[0], "support"))):
    sys.path_importer_cache[folder] = FileFinder(folder, (Loader, [".py"]))
