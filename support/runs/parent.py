"""The checkpoint that a run starts from: that of stage 1, or that of --init-from."""

from model import MMSLT
from support.errors import UserError
from support.runs import weights
from support.runs.checkpoint import Checkpoint, checksum
from support.runs.extractor import Extractor
from support.runs.options import RunOptions
from support.runs.parts import is_same_lm, part_of, parts_that_differ


class Parent:
    def __init__(self, checkpoint: Checkpoint, args: RunOptions) -> None:
        self.checkpoint = checkpoint
        self.is_warm_start = bool(args.init_from)
        self.needs_mapper = args.stage == "finetune"  # which that stage cannot train
        self.changed: set[str] = set()  # the tensors to which it has given other values
        self.taken: set[str] = set()  # the parts that --init-from has supplied
        self.report: list[str] = []  # what to say of those, once the run is sure to start

        # A run resumes only if it began from weights with one of these checksums. Stage 1 may have
        # trained further since, so any of its earlier weights will do. --init-from must be the very
        # same. A run's own last checkpoint can stand in for either.
        ancestors = checkpoint.header.ancestors
        if checkpoint.path.resolve() == args.last_checkpoint().resolve():
            self.acceptable_checksums = ancestors
        elif self.is_warm_start:
            self.acceptable_checksums = [checksum(checkpoint.tensors)]
        else:
            self.acceptable_checksums = checkpoint.header.own_checksums
        self.checksum = self.acceptable_checksums[-1]  # of the weights that it has now

    def load_into(self, model: MMSLT, encoder: str | None, extractor: Extractor | None) -> None:
        """All of stage 1 must fit the model. The last two made the new run's D and V."""
        if self.is_warm_start:
            self.load_same_parts(model, encoder, extractor)
        else:
            self.changed = weights.load(self.checkpoint, model)

    def load_same_parts(
        self, model: MMSLT, encoder: str | None, extractor: Extractor | None
    ) -> None:
        """A part, such as psi_vis, is taken whole or is left new."""
        path = self.checkpoint.path
        differing = parts_that_differ(self.checkpoint, model, encoder, extractor)
        stored = weights.stored_weights(self.checkpoint, model)

        wanted = {part_of(name) for name in weights.to_save(model)}
        offered = {part_of(name) for name in stored}
        if self.checkpoint.is_authors:  # their file has the frozen embeddings too
            offered.discard("lm")

        new = wanted & differing
        if self.needs_mapper and "psi_dm" in new:
            fits = "this network, whose layers have other widths"
            if "psi_dm" not in offered:
                fits = "this run, as it was trained without one"
            elif model.config.video and "psi_vis" in differing:
                fits = "this run's ψ_vis"
            elif self.checkpoint.header.encoder not in (None, encoder):
                fits = f"this run's descriptions, which {encoder} has encoded"
            raise UserError(f"{path} has no mapper for {fits}; only pretrain.py trains one.")

        tensors = {name: stored[name] for name in stored if part_of(name) not in differing}
        self.changed = weights.copy_into(model, tensors)
        self.taken = offered - differing
        others = f"New: {listed(new)}. Unused: {listed(offered & differing)}."
        self.report = [f"Took {listed(self.taken)} from {path}. {others}"]
        if "psi_enc" in new and not is_same_lm(self.checkpoint, model):
            self.report.append(f"{model.config.lm} is not the language model that it had.")
        if "psi_vis" in new and extractor is None and not model.config.imagenet:
            advice = "--imagenet gives it pre-trained ones"
            self.report.append(f"The new psi_vis has random weights; {advice}.")


def listed(parts: set[str]) -> str:
    return ", ".join(sorted(parts)) or "nothing"
