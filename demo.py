"""The whole method on a drawn signer, in a few minutes on a laptop. It needs no data set and no GPU.

    python demo.py

It runs the same commands as a real experiment, with smaller models and frames, and prints each one.
"""

import random
import shlex
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from describe import main as describe
from evaluate import METRICS, score
from evaluate import main as evaluate
from finetune import main as finetune
from pretrain import main as pretrain
from support import signer, standin
from support.cli import Argv, Flags, command, parse, say
from support.sentences import read_sentences

MLLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
STAGE_1 = "--image-size 48 --batch-size 8 --epochs 8 --lr 3e-4"
STAGE_2 = "--epochs 10 --lr 3e-4"


@dataclass
class Options(Flags):
    out: Annotated[str, "where the demo writes, about 400 MB"] = "runs/demo"
    seed: Annotated[int, "decides the split and the training"] = 0


def typed(name: str, flags: list[str]) -> str:
    """A command as the user would type it: installed, or in the checkout."""
    script = "-m support.standin" if name == "standin" else f"{name}.py"
    return f"{f'mmslt-{name}' if __package__ else f'python {script}'} {shlex.join(flags)}"


def run(name: str, stage: Callable, *flags: str) -> None:
    say(f"\n$ {typed(name, list(flags))}")
    stage(flags)


@command
def main(argv: Argv) -> None:
    args = parse(Options, argv, __doc__)
    out, data, lm = Path(args.out), Path(args.out, "data"), Path(args.out, "lm")
    say("The signer is synthetic: a drawing that performs a made-up language of 14 signs, and no real sign language.")
    say("The first run downloads about 1.0 GB: SmolVLM-256M (the MLLM), BERT and ResNet18.")
    if not (data / "test.csv").exists():
        signer.write_dataset(data, args.seed)

    here, seed = ["--out", str(out)], ["--seed", str(args.seed)]
    source = ["--data", str(data), "--lang", "en", *here]
    run("standin", standin.main, *source, *seed)
    run("describe", describe, *source, "--mllm", MLLM, "--max-new-tokens", "48")
    run("pretrain", pretrain, *source, *seed, "--lm", str(lm), *STAGE_1.split())
    run("finetune", finetune, *here, *STAGE_2.split())
    with redirect_stdout(sys.stderr):
        run("evaluate", evaluate, *here, "--augmentation")

    translations, references = (read_sentences(out / "eval" / name).texts for name in ("test.txt", "test.ref.txt"))
    print("\nSentences never seen in training:")
    for translation, reference in list(zip(translations, references, strict=True))[:6]:
        print(f"  signed:     {reference}\n  translated: {translation}")
    # A translation depends on its video alone, so to shuffle the translations is to shuffle the videos.
    shuffled = random.Random(args.seed).sample(translations, len(translations))
    print(f"\n{'':16}" + "".join(f"{name:>9}" for name in METRICS.values()))
    for label, hypotheses in {"test clips": translations, "videos shuffled": shuffled}.items():
        print(f"{label:16}" + "".join(f"{value:9.1f}" for value in score(hypotheses, references, "en").values()))
    print("The second row is what the sentence pattern earns without the right video. The signer is synthetic.")
    print(f"\nOpen {out / 'eval/test.html'} in a browser, then try:")
    print(f"  {typed('translate', [str(data / 'test/000'), *here])}")


if __name__ == "__main__":
    main()
