"""Sparing ψ_enc's linear layers the padding, which is nearly half of a batch's steps."""

from typing import Any

from torch import Tensor, nn

from model import MMSLT


def skip_padding(model: MMSLT) -> None:
    """M stays the same at every real step, because the mask hides the others from attention."""
    hooks = RealSteps()
    model.psi_ma.register_forward_hook(hooks.after_adapter)
    model.psi_enc.register_forward_pre_hook(hooks.before_encoder, with_kwargs=True)
    model.psi_enc.register_forward_hook(hooks.after_encoder, always_call=True)
    for name, layer in model.psi_enc.named_modules():
        if isinstance(layer, nn.Linear) and "lora" not in name:  # LoRA's are too small to gain
            layer.register_forward_pre_hook(hooks.before_layer)
            layer.register_forward_hook(hooks.after_layer)


class RealSteps:
    """Hooks that give a layer only the n real steps of a batch, and then pad its output again.

    They act only if ψ_enc gets the adapter's own mask. A fork's mask may hide steps that it needs.
    """

    def __init__(self) -> None:
        self.mask: Tensor | None = None  # (B, T'), the adapter's latest
        self.real: Tensor | None = None  # (n,), indices into the B·T' steps, while ψ_enc runs
        self.shape: tuple[int, ...] | None = None  # (B, T'), while a layer runs on the n steps

    def after_adapter(self, adapter: nn.Module, inputs: Any, output: Any) -> None:
        self.mask = output[-1]

    def before_encoder(self, encoder: nn.Module, inputs: Any, options: dict[str, Any]) -> None:
        is_adapters_mask = options.get("attention_mask") is self.mask
        if self.mask is not None and is_adapters_mask:
            self.real = self.mask.flatten().nonzero().flatten()

    def after_encoder(self, encoder: nn.Module, inputs: Any, output: Any) -> None:
        self.mask = None
        self.real = None

    def before_layer(self, layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        """(B, T', width) -> (n, width)"""
        [x] = inputs
        self.shape = None
        if self.mask is None or self.real is None or x.shape[:-1] != self.mask.shape:
            return x
        self.shape = self.mask.shape
        return x.flatten(0, 1).index_select(0, self.real)

    def after_layer(self, layer: nn.Module, inputs: Any, y: Tensor) -> Tensor:
        """(n, width) -> (B, T', width), with zeros for padding."""
        if self.shape is None or self.real is None:
            return y
        B, steps = self.shape
        padded = y.new_zeros(B * steps, y.shape[1])
        padded.index_copy_(0, self.real, y)
        return padded.view(B, steps, -1)
