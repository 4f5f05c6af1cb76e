"""Both stages' forward pass on fake CUDA tensors, which have a device and a type but no values.

fake_cuda.py LM PRECISION     prints the device and type of each loss, and of what the layers gave
"""

import json
import sys
from pathlib import Path
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import finetune
import pretrain
from data import Sample, collate
from model import MMSLT, Config, TextEncoder
from support import ranks
from support.language import Tokenizer, load_lm
from support.reading.shapes import Shape
from support.speed.chunks import InChunks

name, precision = sys.argv[1:]
dtype = ranks.autocast_type(precision)
GPU = torch.device("cuda", 0)
ranks.device = lambda: GPU
with (
    patch("torch.cuda.is_available", lambda: True),
    patch("torch.cuda.is_bf16_supported", lambda *_, **__: True),
):
    autocast = torch.autocast("cuda", dtype)

tokenizer = Tokenizer(name, "en")
lm = load_lm(name)
psi_te = TextEncoder(lm)
model = MMSLT(Config(lm=name, imagenet=False), lm)
model.psi_vis.backbone = InChunks(model.psi_vis.backbone)
model.psi_vis.backbone.plan = lambda frames: ["none", "convolutions", "all"]
mmlp = pretrain.MMLP(model, psi_te, tokenizer, pretrain.Options())
slt = finetune.SLT(model, tokenizer, finetune.Options())
found = {}


def note(label, tensor):
    found[label] = f"{tensor.device.type} {tensor.dtype}"


model.psi_dm.register_forward_hook(lambda _, __, D_hat: note("D_hat", D_hat))
model.lm.lm_head.register_forward_hook(lambda _, __, logits: note("logits", logits))

# LayerDrop, which is off, still draws a number on the CPU and reads it.
with FakeTensorMode(), patch("torch.rand", lambda size: 1.0):
    for module in mmlp.modules():
        for key, weight in module._parameters.items():
            if weight is not None:
                fake = torch.empty(weight.shape, dtype=weight.dtype, device=GPU)
                module._parameters[key] = torch.nn.Parameter(fake, weight.requires_grad)
        for key, buffer in module._buffers.items():
            if buffer is not None:
                module._buffers[key] = torch.empty(buffer.shape, dtype=buffer.dtype, device=GPU)

    # As the loader's workers give them: on the CPU. With 250 frames, T' is 64.
    samples = []
    for T, augmentation in ((475, torch.zeros(2, 3)), (250, None), (1, None)):
        frames = torch.zeros(T, 3, 256, 256, dtype=torch.uint8)
        text = "rain in the north"[: 4 + T]
        samples.append(Sample(frames, torch.zeros(T, 768), text, augmentation, Shape(260, 210)))
    batch = collate(samples, 224)

    with autocast:
        losses, _ = mmlp.train()(batch)
        for label, loss in losses.items():
            note(label, loss)
        note("loss_slt", slt.train()(batch)["loss"])
print(json.dumps(found))
