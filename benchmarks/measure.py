"""One side of one row of the benchmark. run.py starts a process for each, so none inherits another's caches or heap."""

import gc
import json
import random
import resource
import shutil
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
from benchmarks.baseline import TOKENS
from data import Loader
from evaluate import score
from model import MMSLT, Config
from support import checkpoint, files, hub, memory, ranks
from support.datasets import DataOptions, Dataset
from support.descriptions import FILE, Writer
from support.files import read_log
from support.language import Tokenizer
from support.state import State
from support.video import Clip
from translate import Translator

DEVICE = ranks.device()
GPU = DEVICE.type == "cuda"
REPEAT = (9 if GPU else 1, True)  # of one clip's translation, after a warm-up


def timed(work: Callable[[], Any], repeats: int = 1, warm: bool = GPU) -> tuple[float, Any]:
    """The median time, and the result. All the work here ends with its result on the CPU, so the GPU is done."""
    times = []
    for _ in range(repeats + warm):
        started = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - started)
    return statistics.median(times[warm:]), result


class Bench:
    def __init__(self, folder: Path, key: str, ours: bool, share: int = 0, shares: int = 1) -> None:
        self.folder, self.key, self.ours = folder, key, ours
        self.plan = json.loads((folder / "plan.json").read_text())
        self.size, self.data = self.plan["image_size"], folder / key
        dataset = Dataset(DataOptions(data=str(self.data), out=str(folder)))
        self.clips, self.dev = (clips := dataset.clips("train")), dataset.clips("dev")
        self.clips = clips[share * len(clips) // shares : (share + 1) * len(clips) // shares]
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

        return {"seconds": timed(work, warm=True)[0]}

    def train(self, stage: str, epochs: int = 1 + GPU) -> dict[str, Any]:
        """Ours is the real command with its default flags, and the time of its steps is the one in its log."""
        if not self.ours:
            return baseline.train(stage, *self.network(), (self.clips, self.dev), epochs, self.data)
        shutil.rmtree(out := self.data / "run", ignore_errors=True)
        first = self.data if stage == "pretrain" else out / "start"
        flags = ["--data", first, "--out", out, "--lm", self.folder / "lm", "--lang", "de", "--no-imagenet"]
        flags += ["--image-size", self.size, "--epochs", epochs]
        if stage == "finetune":  # a stage 1 to start from, on a few frames
            synthetic.write_dataset(first, {"train": [2, 3], "dev": [4]})
            flags += ["--batch-size", 2]
        synthetic.write_descriptions(first, out / "descriptions")
        found, end_epoch = {}, State.end_epoch

        def timed_end(state: State, *args: Any, **options: Any) -> bool:
            found["dev_seconds"] = time.monotonic() - state.stepped_at
            found["save_seconds"], is_best = timed(lambda: end_epoch(state, *args, **options), warm=False)
            return is_best

        with patch.object(State, "end_epoch", timed_end):
            pretrain.main(list(map(str, flags)))
            if stage == "finetune":
                gc.collect()
                flags = ["--data", self.data, "--out", out, "--epochs", epochs, "--max-new-tokens", TOKENS]
                finetune.main(list(map(str, flags)))
        return found | {"seconds": read_log(out / stage)[-1]["train_seconds"]}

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
        _, loading, loaded = (row["train_seconds"] for row in read_log(self.data / "run/pretrain"))
        return {"seconds": loading, "busy": min(1.0, loaded / loading)}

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
        return {"seconds": seconds, "tokens": ids}

    def translate(self) -> dict[str, Any]:
        model, tokenizer = self.network()
        if not self.ours:
            seconds, _ = timed(lambda: baseline.translate(model, tokenizer, self.clips, TOKENS, scored=False), *REPEAT)
            return {"seconds": seconds}
        if self.key == "translate_small_vocab":
            model.vocab = tokenizer.vocabulary([Clip("", Path(), word) for word in synthetic.WORDS]).to(DEVICE)
        translator = Translator(model, tokenizer, TOKENS)
        return {"seconds": timed(lambda: translator.translate(self.clips[0].path), *REPEAT)[0]}

    def describe(self) -> dict[str, Any]:
        with DEVICE:
            processor, model = synthetic.llava(self.plan["mllm"])
        model.to(torch.float32 if not GPU else torch.bfloat16 if self.ours else torch.float16)
        rng, generate = random.Random(0), model.generate
        prompts: list[int] = []  # their lengths
        written: list[int] = []  # those of the replies

        def stop_in_time(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            """Random weights never stop. So a reply's first token is its length: 40 to 110, as in the paper."""
            if (step := ids.shape[1] - prompts[-1]) == 0:
                written.extend(rng.randint(40, 110) for _ in ids)
                return scores.index_put((torch.arange(len(ids)), torch.tensor(written[-len(ids) :])), scores.max() + 1)
            scores[:, model.generation_config.eos_token_id] = torch.where(ids[:, -step] == step + 1, 1e9, -1e9)
            return scores

        def generate_varied(input_ids: torch.Tensor, **inputs: Any) -> Any:
            prompts.extend([input_ids.shape[1]] * ("pixel_values" in inputs))
            return generate(input_ids, **inputs, logits_processor=[stop_in_time])

        model.generate, args = generate_varied, describe.Options(prompt=describe.PROMPTS["3"])
        text, vision = (
            sum(p.numel() for p in part.parameters())
            for part in (model.model.language_model.layers, model.model.vision_tower)
        )
        with ExitStack() as stack:
            stack.enter_context(patch.multiple(hub, load=lambda *_: processor, load_model=lambda *_, **__: model))
            (path := self.data / FILE).unlink(missing_ok=True)
            store = Writer(stack.enter_context(files.connect(path)), path, {"every": 1}, None)

            def work() -> None:
                if self.ours:
                    for replies in describe.describe(describe.new_jobs(self.clips, store), args, DEVICE):
                        store.add_texts({i: text for i, text, _ in replies})
                else:
                    baseline.describe(processor, model, args.prompt, self.clips)

            seconds, _ = timed(work, warm=False)
        frame = text * prompts[0] + vision * 2 * processor.num_image_tokens  # the whole frame, and one tile
        return {"seconds": seconds, "flops": 2 * (frame * len(written) + text * sum(written)), "tokens": written}

    def run(self) -> dict[str, Any]:
        kind, _, variant = self.key.partition("_")
        if variant == "16gb" and GPU:
            torch.cuda.set_per_process_memory_fraction(min(1.0, 15e9 / torch.cuda.mem_get_info()[1]))
        elif variant == "16gb":
            memory.device_bytes = lambda: 16e9
        if kind in ("pretrain", "finetune"):
            found = self.train(kind, epochs=1) if variant else self.train(kind)
        else:
            found = getattr(self, kind)()
        found |= {"frames": sum(x.frames for x in self.clips), "dev_frames": sum(x.frames for x in self.dev)}
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return found | {"peak_gb": (torch.cuda.max_memory_allocated() if GPU and kind != "load" else resident) / 1e9}


if __name__ == "__main__":
    print(json.dumps(Bench(Path(sys.argv[1]), sys.argv[2], sys.argv[3] == "ours", *map(int, sys.argv[4:])).run()))
