"""The checkpoint that a run starts from: that of stage 1, or that of --init-from."""

from model import MMSLT
from support.console import say
from support.errors import UserError
from support.runs import weights
from support.runs.checkpoint import Checkpoint, checksum
from support.runs.options import RunOptions


class Parent:
    def __init__(self, checkpoint: Checkpoint, args: RunOptions) -> None:
        self.checkpoint = checkpoint
        self.is_warm_start = bool(args.init_from)
        self.needs_mapper = args.stage == "finetune"  # which that stage cannot train
        self.changed: set[str] = set()  # the tensors to which it has given other values

        # A run resumes only if it began from weights with one of these checksums. Stage 1 may have
        # trained further since, so any of its earlier weights will do. --init-from must be the very
        # same. A run's own last checkpoint can stand in for either.
        self.acceptable_checksums = checkpoint.header.ancestors
        is_own = checkpoint.path.resolve() == args.last_checkpoint().resolve()
        if self.is_warm_start and not is_own:
            self.acceptable_checksums = [checksum(checkpoint.tensors)]
        self.checksum = self.acceptable_checksums[-1]  # of the weights that it has now

    def load_into(self, model: MMSLT) -> None:
        """All of stage 1 must fit the model. Of --init-from, it takes the parts that do."""
        if self.is_warm_start:
            self.load_parts_that_fit(model)
        else:
            self.changed = weights.load(self.checkpoint, model)

    def load_parts_that_fit(self, model: MMSLT) -> None:
        """A part, such as psi_vis, is taken if all of it fits, and is otherwise left new."""
        path = self.checkpoint.path
        model_tensors = model.state_dict()
        fitting = {}
        for name, tensor in self.checkpoint.tensors.items():
            if name in model_tensors and tensor.shape == model_tensors[name].shape:
                fitting[name] = tensor

        new_parts = {weights.part_of(name) for name in weights.to_save(model).keys() - fitting}
        if self.checkpoint.header.lm not in (None, model.lm.origin.fingerprint):
            new_parts.add("lm")
        if self.needs_mapper and "psi_dm" in new_parts:
            cause = f"{path} has no mapper that fits, and only pretrain.py trains one"
            raise UserError(f"{cause}; start there.")

        taken = {name: fitting[name] for name in fitting if weights.part_of(name) not in new_parts}
        self.changed = weights.copy_into(model, taken)
        taken_parts = {weights.part_of(name) for name in taken}
        say(f"Took {listed(taken_parts)} from {path}. New: {listed(new_parts)}.")


def listed(parts: set[str]) -> str:
    return ", ".join(sorted(parts)) or "nothing"
