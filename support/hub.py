"""Loading pre-trained models, from the Hugging Face hub or a folder, without running code that comes with them."""

import contextlib, logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any
import torch
import transformers
from huggingface_hub.utils import enable_progress_bars
from support.cli import UserError, first_line

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
enable_progress_bars()  # downloads keep theirs
logging.getLogger("huggingface_hub").setLevel(logging.ERROR)


@contextlib.contextmanager
def loading(name: str) -> Iterator[None]:
    try:
        yield
    except (UserError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # the hub, its HTTP client and each file format have errors of their own
        if Path(name).is_dir() or not isinstance(error, OSError):
            raise UserError(f"cannot load {name}: {first_line(error)}.") from None
        raise UserError(f"cannot download {name}, nor is it a folder; check the name and the network.") from None


def load(auto_class: Any, name: str, **options: Any) -> Any:
    with loading(name):
        return auto_class.from_pretrained(name, trust_remote_code=False, **options)


def load_model(auto_class: Any, name: str, dtype: torch.dtype = torch.float32, **options: Any) -> Any:
    model, info = load(auto_class, name, dtype=dtype, output_loading_info=True, **options)
    # transformers would fill a missing weight with random numbers. BERT's pooler is never used.
    if missing := sorted(key for key in info["missing_keys"] if "pooler" not in key):
        raise UserError(f"{name} lacks {len(missing)} of its weights, such as {missing[0]}.")
    return model.eval()
