"""The scripts import each other by bare names. Installed, they are in the package `mmslt`."""

import re

MODULES = "data demo describe evaluate finetune model pretrain support tools translate"
OWN_IMPORT = re.compile(rf"^( *from )(?=({MODULES.replace(' ', '|')})[. ])", re.MULTILINE)


def with_prefix(source: str) -> str:
    """Turn each `from data import ...` into `from mmslt.data import ...`."""
    return OWN_IMPORT.sub(r"\1mmslt.", source)
