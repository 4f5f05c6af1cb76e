"""What every command does once, as it starts. The server of jobs.py does it for all its forks."""

import importlib

from transformers.conversion_mapping import get_checkpoint_conversion_mapping

LIBRARIES = (
    "av",
    "kornia_rs",
    "peft",
    "sacrebleu",
    "torch.utils.tensorboard",
    "torchvision",
    "transformers.models.auto.processing_auto",
    "transformers.models.llava_onevision.modeling_llava_onevision",
    "transformers.models.mbart.modeling_mbart",
    "transformers.models.mbart50.tokenization_mbart50",
    "typeguard",
    "tyro",
)

for name in LIBRARIES:
    importlib.import_module(name)
get_checkpoint_conversion_mapping("mbart")  # the first call compiles a thousand patterns
