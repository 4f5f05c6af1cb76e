"""Loading pre-trained models, from the Hugging Face hub or a folder, without their own code."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.utils import enable_progress_bars

from support.errors import UserError, first_line

# The libraries stay quiet, except for the progress bars of downloads.
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
enable_progress_bars()
logging.getLogger("huggingface_hub").setLevel(logging.ERROR)


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turn whatever goes wrong in loading `name` into one sentence."""
    try:
        yield
    except (UserError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # the hub, its HTTP client and each file format have their own
        if isinstance(error, OSError) and not Path(name).is_dir():
            advice = "check the name and the network"
            raise UserError(f"cannot download {name}, nor is it a folder; {advice}.") from None
        raise UserError(f"cannot load {name}: {first_line(error)}.") from None


def load(auto_class: Any, name: str, **options: Any) -> Any:
    """auto_class.from_pretrained(name), for a config, tokenizer or processor."""
    with loading(name):
        return auto_class.from_pretrained(name, trust_remote_code=False, **options)


def load_model(
    auto_class: Any, name: str, dtype: torch.dtype = torch.float32, **options: Any
) -> transformers.PreTrainedModel:
    """The same for a model, which is returned in eval mode."""
    model, report = load(
        auto_class,
        name,
        dtype=dtype,
        use_kernels=False,  # or on a GPU, transformers may fetch code from the hub for its layers
        output_loading_info=True,
        **options,
    )

    # transformers would fill a missing weight with random numbers. BERT's pooler is never used.
    missing = sorted(key for key in report["missing_keys"] if "pooler" not in key)
    if missing:
        raise UserError(f"{name} lacks {len(missing)} of its weights, such as {missing[0]}.")
    return model.eval()
