"""One side of one row of the benchmark. Each has its own process, with its own caches and heap."""

import gc
import json
import random
import resource
import shutil
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

import describe
import finetune
import pretrain
from benchmarks import baseline, switches, synthetic
from benchmarks.baseline import TOKENS
from data import Batch, ClipDataset, load_batches
from evaluate import score
from model import MMSLT, Config
from support import files, hub, ranks
from support.descriptions import pipeline
from support.descriptions.jobs import Recipe
from support.descriptions.store import FILE
from support.descriptions.task import PROMPTS
from support.descriptions.writer import Writer
from support.language import Tokenizer, load_lm
from support.options import DataOptions
from support.reading.clips import Entry, read_frames
from support.reading.corpus import Corpus
from support.reading.shapes import Shape, shape_of
from support.runs.state import State
from support.speed import memory
from support.speed.inference import chunked
from support.speed.vocabulary import restrict_vocabulary
from tools import extract
from translate import Translator

DEVICE = ranks.device()
GPU = DEVICE.type == "cuda"
REPEATS = 9 if GPU else 3  # of the rows that take only moments


def timed(work: Callable[[], Any], repeats: int = 1, warm_up: bool = GPU) -> tuple[float, Any]:
    """The median time, and the result. All the work here ends on the CPU, so the GPU is done."""
    if warm_up:
        work()
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - started)
    return statistics.median(times), result


class Bench:
    """It takes the `share`-th of `shares` equal parts of the row's clips."""

    def __init__(self, folder: Path, key: str, ours: bool, share: int = 0, shares: int = 1) -> None:
        self.folder = folder
        self.key = key
        self.ours = ours
        self.plan = json.loads((folder / "plan.json").read_text())
        self.size = self.plan["image_size"]
        self.data = folder / key

        corpus = Corpus(DataOptions(data=str(self.data), out=str(folder)))
        clips = corpus.clips(["train"])
        self.clips = clips[share * len(clips) // shares : (share + 1) * len(clips) // shares]
        self.dev = corpus.clips(["dev"])
        if ours:
            ranks.start()  # as every command does

    def network(self) -> tuple[MMSLT, Tokenizer]:
        torch.manual_seed(0)
        config = Config(lm=str(self.folder / "lm"), imagenet=False, image_size=self.size)
        model = MMSLT(config, load_lm(config.lm))
        tokenizer = Tokenizer(config.lm, "de")
        if self.ours and self.key == "translate_small_vocab":
            words = [Entry("", Path(), word) for word in synthetic.WORDS]
            restrict_vocabulary(model, tokenizer, tokenizer.tokens_in(words))
        if self.ours and model.psi_vis is not None:  # as a checkpoint of our training would say
            dtype = ranks.autocast_type(self.plan["precision"])
            chunked(model.psi_vis).was_trained_in_bf16 = dtype == torch.bfloat16
        return model.to(DEVICE), tokenizer

    def load(self) -> dict[str, Any]:
        """What a worker does, on one core. Our warp is the device's, and in the training rows."""
        torch.set_num_threads(1)

        def ours() -> None:
            dataset = ClipDataset(
                self.clips, Config(image_size=self.size), augment_seed=0, thin=True
            )
            dataset.cached_load_frames.room = 0  # a worker keeps no clips
            for i in range(len(dataset)):
                dataset[i]

        def theirs() -> None:
            for _ in baseline.batches(self.clips, 4, self.size, training=True, workers=0):
                pass

        seconds, _ = timed(ours if self.ours else theirs, REPEATS, warm_up=True)
        return {"seconds": seconds}

    def train(self, stage: str, epochs: int) -> dict[str, Any]:
        """Ours is the real command with its default flags, and its steps' time is from its log."""
        if not self.ours:
            model, tokenizer = self.network()
            return baseline.train(stage, model, tokenizer, self.clips, self.dev, epochs, self.data)

        out = self.data / "run"
        shutil.rmtree(out, ignore_errors=True)
        common = ["--out", out, "--epochs", epochs, "--precision", self.plan["precision"]]
        visual = ["--no-imagenet", "--image-size", self.size]
        network = ["--lm", self.folder / "lm", *visual]
        data = self.data
        stage_1_data = self.data
        if stage == "finetune":  # it needs a stage 1 to start from, and a few frames will do
            stage_1_data = out / "start"
            synthetic.write_dataset(stage_1_data, {"train": [2, 3], "dev": [4]}, self.frame_shape())
            network += ["--batch-size", 2]
        synthetic.write_descriptions(stage_1_data, out / "descriptions")

        def features_of(source: Path, *options: object) -> Path:
            to = out / f"features-of-{source.name}"
            flags = ["--data", source, "--lang", "de", "--out", out, "--to", to, *visual, *options]
            extract.main([str(flag) for flag in flags])
            return to

        if self.key.endswith("features"):
            stage_1_data = features_of(stage_1_data, "--descriptions-from", out)
            data = features_of(data) if stage == "finetune" else stage_1_data

        found = {}
        end_epoch = State.end_epoch

        def timed_end_epoch(state: State, *args: Any, **options: Any) -> None:
            found["dev_seconds"] = time.monotonic() - state.stepped_at
            seconds, _ = timed(lambda: end_epoch(state, *args, **options), warm_up=False)
            found["save_seconds"] = seconds

        with patch.object(State, "end_epoch", timed_end_epoch):
            flags = ["--data", stage_1_data, "--lang", "de", *common, *network]
            pretrain.main([str(flag) for flag in flags])
            if stage == "finetune":
                gc.collect()
                flags = ["--data", data, "--max-new-tokens", TOKENS, *common]
                finetune.main([str(flag) for flag in flags])
        return found | {"seconds": files.read_log(out / stage)[-1]["train_seconds"]}

    def frame_shape(self) -> Shape:
        [frame] = read_frames(self.clips[0], [0])
        return shape_of(frame)

    def busy(self) -> dict[str, Any]:
        """An epoch from batches already on the device, as a share of one that loads them."""
        kept: list[Batch] = []

        def replay(dataset: ClipDataset, *args: Any) -> Iterator[Batch]:
            if dataset.epoch == 2:
                yield from kept
                return
            for batch in load_batches(dataset, *args):
                if dataset.epoch == 1:  # the first epoch is a warm-up, and the dev split has none
                    kept.append(batch)
                yield batch

        with patch.object(pretrain, "load_batches", replay):
            self.train("pretrain", epochs=3)
        log = files.read_log(self.data / "run/pretrain")
        _, loading, loaded = [row["train_seconds"] for row in log]
        return {"seconds": loading, "busy": min(1.0, loaded / loading)}

    def evaluate(self) -> dict[str, Any]:
        model, tokenizer = self.network()

        def work() -> list[list[int]]:
            if self.ours:
                results: Any = Translator(model, tokenizer, TOKENS).translate_each(self.clips)
                ids = [translation.ids for translation in results]
            else:
                ids = baseline.translate(model, tokenizer, self.clips, TOKENS, scored=True)
            score([tokenizer.decode(row) for row in ids], [clip.text for clip in self.clips])
            return ids

        seconds, ids = timed(work)
        return {"seconds": seconds, "tokens": ids}

    def translate(self) -> dict[str, Any]:
        model, tokenizer = self.network()
        translator = Translator(model, tokenizer, TOKENS) if self.ours else None

        def work() -> None:
            if translator is not None:
                translator.translate(self.clips[0].path)
            else:
                baseline.translate(model, tokenizer, self.clips, TOKENS, scored=False)

        seconds, _ = timed(work, REPEATS, warm_up=True)
        return {"seconds": seconds}

    def describe(self) -> dict[str, Any]:
        with DEVICE:
            processor, model = synthetic.llava(self.plan["mllm"])
        if GPU:
            model.to(torch.float16)
        replies = VariedReplies(model)
        text_weights = count_weights(model.model.language_model.layers)
        vision_weights = count_weights(model.model.vision_tower)
        recipe = Recipe(prompt=PROMPTS["3"])

        def ours() -> None:
            with patch.multiple(hub, load=lambda *_: processor, load_model=lambda *_, **__: model):
                mllm = describe.MLLM(recipe, DEVICE)
            path = self.data / FILE
            path.unlink(missing_ok=True)
            with files.connect(path) as db:
                store = Writer(db, path, recipe, self.clips)
                jobs = store.frames_without_text()
                for texts in pipeline.describe(jobs, lambda: mllm, recipe, describe.Options()):
                    store.add_texts(texts)

        def theirs() -> None:
            baseline.describe(processor, model, recipe.prompt, self.clips)

        seconds, _ = timed(ours if self.ours else theirs, warm_up=False)

        # The vision tower sees the whole frame, and one tile.
        image_tokens = 2 * processor.num_image_tokens
        frame = text_weights * replies.prompt_length + vision_weights * image_tokens
        flops = 2 * (frame * len(replies.lengths) + text_weights * sum(replies.lengths))
        return {"seconds": seconds, "flops": flops, "tokens": replies.lengths}

    def run(self) -> dict[str, Any]:
        kind, _, variant = self.key.partition("_")
        if variant == "16gb" and GPU:
            _, total = torch.cuda.mem_get_info()
            torch.cuda.set_per_process_memory_fraction(min(1.0, 15e9 / total))
        elif variant == "16gb":
            memory.device_bytes = lambda: 16e9

        if kind in ("pretrain", "finetune"):
            # The last epoch is timed. Where it is short, an earlier one warms up.
            is_short = (GPU and not variant) or (variant == "features" and (GPU or self.ours))
            found = self.train(kind, epochs=2 if is_short else 1)
        else:
            found = getattr(self, kind)()

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        if sys.platform != "darwin":
            peak *= 1024
        if GPU and kind != "load":
            peak = torch.cuda.max_memory_allocated()
        return found | {
            "frames": sum(clip.frames for clip in self.clips),
            "dev_frames": sum(clip.frames for clip in self.dev),
            "peak_gb": peak / 1e9,
        }


def count_weights(module: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


class VariedReplies:
    """Random weights never stop. This makes a model's replies 40 to 110 tokens, as in the paper."""

    def __init__(self, model: Any) -> None:
        self.rng = random.Random(0)
        self.eos = model.generation_config.eos_token_id
        self.prompt_length = 0
        self.lengths: list[int] = []
        self.plain_generate = model.generate
        model.generate = self.generate

    def generate(self, input_ids: torch.Tensor, **inputs: Any) -> Any:
        if "pixel_values" in inputs:  # and not a later stride
            self.prompt_length = input_ids.shape[1]
        return self.plain_generate(input_ids, **inputs, logits_processor=[self.steer])

    def steer(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """A reply's first token is made to be its length, so that later steps can look it up."""
        step = ids.shape[1] - self.prompt_length
        if step == 0:
            lengths = [self.rng.randint(40, 110) for _ in ids]
            self.lengths += lengths
            scores[range(len(ids)), lengths] = scores.max() + 1
        else:
            is_due = ids[:, -step] == step + 1
            scores[:, self.eos] = torch.where(is_due, 1e9, -1e9)
        return scores


if __name__ == "__main__":
    folder, key, side, *share = sys.argv[1:]
    with switches.without(side):
        bench = Bench(Path(folder), key, side != "baseline", *map(int, share))
        print(json.dumps(bench.run()))
