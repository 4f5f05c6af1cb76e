"""--init-from: which parts of a checkpoint's network are parts of the new one too."""

from model import MMSLT, Config
from support.options import fields_of
from support.runs import weights
from support.runs.checkpoint import Checkpoint
from support.runs.extractor import Extractor, visual_checksum


def part_of(name: str) -> str:
    """The part that a tensor is in. The language model's halves are psi_enc and psi_dec."""
    if name.startswith("lm.") and ".encoder." in name:
        return "psi_enc"
    if name.startswith("lm.") and ".decoder." in name:
        return "psi_dec"
    return name.partition(".")[0]


def parts_that_differ(
    checkpoint: Checkpoint, model: MMSLT, encoder: str | None, extractor: Extractor | None
) -> set[str]:
    """A part differs if its own settings do, or if it is fed by a part that differs.

    `encoder` is the ψ_de of the new run, and `extractor` the ψ_vis of its features. Equal shapes
    prove nothing: ResNet34 has every tensor of ResNet18. But they are all that is known of a
    fork's own part.
    """
    old = Config(**fields_of(Config, checkpoint.header.settings))
    new = model.config
    differing = parts_of_other_shapes(checkpoint, model)

    if not is_same_lm(checkpoint, model):
        differing |= {"psi_enc", "psi_dec", "lm"}
    if old.backbone != new.backbone or old.video != new.video:
        differing.add("psi_vis")
    if old.feature_width != new.feature_width:
        differing.add("psi_vis")
    if extractor is not None and extractor.checksum != visual_checksum(checkpoint.tensors):
        differing.add("psi_vis")

    # ψ_dm goes from V to D. A checkpoint from before format 3 does not say what its D was.
    is_other_V = new.video and "psi_vis" in differing
    is_other_D = new.descriptions and checkpoint.header.encoder not in (None, encoder)
    if is_other_V or is_other_D:
        differing.add("psi_dm")

    # ψ_ma takes V, and D̂ or D.
    is_other_D_hat = model.psi_dm is not None and "psi_dm" in differing
    if is_other_V or is_other_D or is_other_D_hat or adapter_of(old) != adapter_of(new):
        differing.add("psi_ma")

    # LoRA is kept even after a new adapter, for what it has learned of the sentences.
    return differing


def adapter_of(config: Config) -> tuple[bool, bool, bool, str]:
    """The settings that say what the adapter takes, and how."""
    has_mapper = config.descriptions and config.mapper
    return config.video, config.descriptions, has_mapper, config.temporal


def parts_of_other_shapes(checkpoint: Checkpoint, model: MMSLT) -> set[str]:
    """Those with a tensor that only one side has, or that has two shapes."""
    stored = weights.stored_weights(checkpoint, model)
    tensors = model.state_dict()
    names = weights.to_save(model).keys() - stored.keys()
    for name in stored:
        if name not in tensors or tensors[name].shape != stored[name].shape:
            names.add(name)
    return {part_of(name) for name in names}


def is_same_lm(checkpoint: Checkpoint, model: MMSLT) -> bool:
    if not checkpoint.is_authors:
        return weights.has_its_lm(checkpoint, model)
    if model.config.lm == Config.lm:
        return True

    # Their file holds the frozen weights too, so a copy of their model shows by its values.
    theirs = checkpoint.tensors
    ours = weights.hub_tensors(model)
    shared = ours.keys() & theirs.keys()
    return bool(shared) and all(weights.same_values(ours[name], theirs[name]) for name in shared)
