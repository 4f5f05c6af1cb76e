"""The network of a checkpoint, ready to translate."""

import os
from dataclasses import replace

import torchvision

from model import MMSLT, Config, imagenet_file
from support import hub, ranks
from support.errors import UserError
from support.language import Tokenizer, load_lm
from support.options import Fit, fields_of
from support.reading import layouts
from support.reading.shapes import AuthorsConfig
from support.runs import weights
from support.runs.checkpoint import Checkpoint
from support.runs.record import Record
from support.speed.inference import chunked
from support.speed.vocabulary import restrict_vocabulary

# torchvision's families whose classifier is the one layer `fc`, which model.py takes off.
RESNETS = ("resnet", "resnext", "wide_resnet")
WITHOUT_WEIGHTS = ("regnet", "shufflenet")  # whose ImageNet weights are not on the hub


def load_network(
    checkpoint: Checkpoint, lm: str | None = None, lang: str | None = None, fit: Fit | None = None
) -> tuple[MMSLT, Tokenizer]:
    """On this rank's device. `lm`, `lang` and `fit` take the place of the checkpoint's own."""
    settings = checkpoint.header.settings
    lang = lang or settings.get("lang")
    if not lang:
        cause = "the authors' checkpoint does not name its language"
        raise UserError(f"{cause}; give --lang de or --lang zh.")
    if not lm:
        check_lm_is_there(checkpoint)

    config = Config(**fields_of(Config, settings))
    if checkpoint.is_authors:
        config = with_authors_data(config, lang)
    config = replace(config, lm=lm or config.lm, fit=fit or config.fit)
    config = replace(config, imagenet=False)  # ψ_vis is about to be loaded
    check_backbone(config)

    model = MMSLT(config, load_lm(config.lm, config.lm_bf16))
    tokenizer = Tokenizer(config.lm, lang)
    if "vocab" in checkpoint.tensors:
        restrict_vocabulary(model, tokenizer, checkpoint.tensors["vocab"])
    weights.load(checkpoint, model)
    checkpoint.check_tokenizer(tokenizer.fingerprint(), config.lm)

    if model.psi_vis is not None and backbone_ran_in_bf16(checkpoint):
        chunked(model.psi_vis).was_trained_in_bf16 = True
    return model.to(ranks.device()), tokenizer


def backbone_ran_in_bf16(checkpoint: Checkpoint) -> bool:
    """Earlier releases did not record that. Features are always extracted in float32."""
    if not checkpoint.header.training:
        return False
    run = Record(**checkpoint.header.training[-1])
    return run.flags.get("precision") == "bf16" and not run.features


def with_authors_data(config: Config, lang: str) -> Config:
    """Their file does not say what its clips were like, but its language names the data set."""
    for layout in (layouts.PHOENIX14T, layouts.CSL_DAILY):
        if lang.lower().startswith(str(layout.lang)):
            theirs = AuthorsConfig(**vars(config))
            return replace(theirs, frame_rate=layout.fps, aspect=layout.aspect)
    return config


def check_lm_is_there(checkpoint: Checkpoint) -> None:
    """A folder that is gone would be taken for the name of a model on the hub."""
    header = checkpoint.header
    was_a_folder = "lm" in header.nearby
    if was_a_folder and not os.path.isdir(header.settings["lm"]):
        cause = f"the language model is no longer in {header.settings['lm']}"
        raise UserError(f"{cause}; name its folder with --lm.")


def check_backbone(config: Config) -> None:
    """Refuse a backbone that does not exist, or a ResNet whose weights cannot be downloaded."""
    name = config.backbone
    if not config.video or config.feature_width is not None:
        return
    with hub.loading(f"the backbone {name}"):
        if name.startswith("timm/"):
            import timm  # only here, because the paper's network does not need it

            timm.get_pretrained_cfg(name.removeprefix("timm/"), allow_unregistered=False)
            return

        known = torchvision.models.list_models(torchvision.models)
        if name not in known or not name.startswith(RESNETS + WITHOUT_WEIGHTS):
            cause = f"the backbone {name} is none of torchvision's ResNets"
            raise UserError(f"{cause}; give one of timm's models as timm/NAME.")
        if config.imagenet and name.startswith(WITHOUT_WEIGHTS):
            raise UserError(f"the hub has no weights for the backbone {name}; add --no-imagenet.")
        if config.imagenet:
            imagenet_file(name)
