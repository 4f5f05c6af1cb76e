"""One side of one row of the benchmark. run.py starts a process for each, so none inherits another's caches or heap."""

import gc
import json
import random
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import tee
from pathlib import Path
from typing import Any
from unittest.mock import patch
import torch
import describe
import finetune
import pretrain
from benchmarks import baseline, synthetic
from data import Loader
from evaluate import score
from model import MMSLT, Config
from support import checkpoint, files, hub, ranks
from support.datasets import DataOptions, Dataset
from support.descriptions import FILE, Writer
from support.files import read_log
from support.language import Tokenizer
from support.video import Clip
from translate import Translator

TOKENS = 21  # in a PHOENIX14T translation. Random weights never write </s>, so this is the limit.
DEVICE = ranks.device()
GPU = DEVICE.type == "cuda"


def timed(work: Callable[[], Any], repeats: int = 1, warm: bool = GPU) -> tuple[float, Any]:
    """The median time, and the result. All the work here ends with its result on the CPU, so the GPU is done."""
    times = []
    for _ in range(repeats + warm):
        started = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - started)
    return statistics.median(times[warm:]), result


class Bench:
    def __init__(self, folder: Path, key: str, ours: bool) -> None:
        self.folder, self.key, self.ours = folder, key, ours
        self.plan = json.loads((folder / "plan.json").read_text())
        self.size, self.data = self.plan["image_size"], folder / key
        self.clips: list[Clip] = Dataset(DataOptions(data=str(self.data), out=str(folder))).clips("train")
        if ours:
            ranks.start()  # as every command does

    def network(self) -> tuple[MMSLT, Tokenizer]:
        torch.manual_seed(0)
        settings = {"lm": str(self.folder / "lm"), "lang": "de", "imagenet": False, "image_size": self.size}
        model, tokenizer = checkpoint.build(settings, DEVICE, fresh=True)
        return model if self.ours else baseline.prepare(model), tokenizer

    def load(self) -> dict[str, Any]:
        """What a worker does, on one core. Ours leaves the warp to the device, and the training rows pay for it."""
        torch.set_num_threads(1)

        def work() -> None:
            if self.ours:
                for clip in self.clips:
                    Loader(Config(image_size=self.size)).read_thinned(clip)  # a new loader, with nothing cached
            else:
                for _ in baseline.batches(self.clips, 4, self.size, training=True, workers=0):
                    pass

        return {"seconds": timed(work, 3, warm=True)[0], "items": sum(clip.frames for clip in self.clips)}

    def train(self, stage: str, epochs: int = 1 + GPU) -> dict[str, Any]:
        """Ours is the real command with its default flags, and the time is the one in its log."""
        if not self.ours:
            return {"seconds": baseline.train(stage, *self.network(), self.clips, epochs), "items": len(self.clips)}
        first = self.data if stage == "pretrain" else self.folder / f"{self.key}_start"
        flags = ["--data", first, "--out", first, "--lm", self.folder / "lm", "--lang", "de", "--no-imagenet"]
        flags += ["--image-size", self.size, "--epochs", epochs]
        if stage == "finetune":  # a stage 1 to start from, on a few frames
            synthetic.write_dataset(first, {"train": [2, 3], "dev": [4]})
            flags += ["--batch-size", 2]
        synthetic.write_descriptions(first, first / "descriptions")
        pretrain.main(list(map(str, flags)))
        if stage == "finetune":
            gc.collect()
            flags = ["--data", self.data, "--out", self.data, "--checkpoint", first / "pretrain/best.safetensors"]
            finetune.main(list(map(str, [*flags, "--epochs", epochs, "--max-new-tokens", 2])))
        return {"seconds": read_log(self.data / stage)[-1]["train_seconds"], "items": len(self.clips)}

    def busy(self) -> dict[str, Any]:
        """An epoch from batches that are already on the device, as a share of the same epoch with its loading."""
        batches = Loader.batches

        copies: list[Iterator] = []

        def replay(loader: Loader, clips: list[Clip], batch_size: int, seeds: Any = None) -> Iterator:
            if not seeds or seeds[0][1] == 0:  # the dev split, and the warm-up
                return batches(loader, clips, batch_size, seeds)
            if seeds[0][1] == 1:
                copies[:] = tee(batches(loader, clips, batch_size, seeds))
            return copies.pop()

        with patch.object(Loader, "batches", replay):
            self.train("pretrain", epochs=3)
        _, loading, loaded = (row["train_seconds"] for row in read_log(self.data / "pretrain"))
        return {"seconds": loading, "items": len(self.clips), "busy": min(1.0, loaded / loading)}

    def evaluate(self) -> dict[str, Any]:
        model, tokenizer = self.network()

        def work() -> list[list[int]]:
            if self.ours:
                ids = [
                    t.ids
                    for t in Translator(model, tokenizer, TOKENS).split(
                        self.clips, Loader(Config(image_size=self.size))
                    )
                ]
            else:
                ids = baseline.translate(model, tokenizer, self.clips, TOKENS, scored=True)
            score([tokenizer.decode(row) for row in ids], [clip.text for clip in self.clips])
            return ids

        seconds, ids = timed(work)
        return {"seconds": seconds, "items": len(self.clips), "tokens": ids}

    def translate(self) -> dict[str, Any]:
        model, tokenizer = self.network()
        if not self.ours:
            seconds, _ = timed(lambda: baseline.translate(model, tokenizer, self.clips, TOKENS, scored=False), 3, True)
            return {"seconds": seconds, "items": 1}
        if self.key == "translate_small_vocab":
            model.vocab = tokenizer.vocabulary([Clip("", Path(), word) for word in synthetic.WORDS]).to(DEVICE)
        translator = Translator(model, tokenizer, TOKENS)
        return {"seconds": timed(lambda: translator.translate(self.clips[0].path), 3, True)[0], "items": 1}

    def describe(self) -> dict[str, Any]:
        with DEVICE:
            processor, model = synthetic.llava(self.plan["mllm"])
        model.to(torch.float32 if not GPU else torch.bfloat16 if self.ours else torch.float16)
        rng, generate, counted = random.Random(0), model.generate, []

        def generate_varied(input_ids: torch.Tensor, **inputs: Any) -> torch.Tensor:
            """Random weights never stop, so each reply is cut at 40 to 110 tokens, like the paper's examples."""
            ends = torch.tensor([input_ids.shape[1] + rng.randint(40, 110) for _ in input_ids], device=DEVICE)
            counted.append((int(ends.sum()), len(inputs["pixel_values"].flatten(0, 1))))
            return generate(input_ids, **inputs, stopping_criteria=[lambda ids, *_, **__: ends <= ids.shape[1]])

        model.generate = generate_varied
        args = describe.Options(prompt=describe.PROMPTS["3"])
        with ExitStack() as stack:
            stack.enter_context(patch.multiple(hub, load=lambda *_: processor, load_model=lambda *_, **__: model))
            path = self.data / f"{self.ours}-{FILE}"
            store = Writer(stack.enter_context(files.connect(path)), path, {"every": 1}, None)

            def work() -> None:
                if self.ours:
                    for replies in describe.describe(describe.new_jobs(self.clips, store), args, DEVICE):
                        store.add_texts({i: text for i, text, _ in replies})
                else:
                    baseline.describe(describe.MLLM(args, DEVICE), self.clips)

            seconds, _ = timed(work, warm=False)
        tokens, tiles = map(sum, zip(*counted, strict=True))
        text, vision = (
            sum(p.numel() for p in part.parameters())
            for part in (model.model.language_model.layers, model.model.vision_tower)
        )
        flops = 2 * (text * tokens + vision * tiles * processor.num_image_tokens)
        return {"seconds": seconds, "items": sum(clip.frames for clip in self.clips), "flops": flops}

    def run(self) -> dict[str, Any]:
        kind, _, variant = self.key.partition("_")
        if variant == "16gb" and GPU:
            torch.cuda.set_per_process_memory_fraction(min(1.0, 15e9 / torch.cuda.mem_get_info()[1]))
        if kind in ("pretrain", "finetune"):
            found = self.train(kind, epochs=1) if variant else self.train(kind)
        else:
            found = getattr(self, kind)()
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return found | {"peak_gb": (torch.cuda.max_memory_allocated() if GPU and kind != "load" else resident) / 1e9}


if __name__ == "__main__":
    print(json.dumps(Bench(Path(sys.argv[1]), sys.argv[2], ours=sys.argv[3] == "ours").run()))
