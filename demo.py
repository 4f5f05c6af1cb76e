"""The whole method on drawn signers, in a few minutes on a laptop. It needs no data set and no GPU.

    python demo.py

It runs the same commands as a real experiment, with smaller models and frames, and prints each one.
The signers' made-up language has 14 signs. They sign DAY PLACE WEATHER STRENGTH, and the sentence
runs the other way: "heavy rain reaches the north on monday".
"""

import random
import shlex
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from describe import main as describe
from evaluate import main as evaluate
from evaluate import score
from finetune import main as finetune
from pretrain import main as pretrain
from support import cli, files, signers, standin
from support.console import say
from support.options import Flags, require_not_negative
from support.scoring.results import METRICS

MLLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
DESCRIBE = f"--mllm {MLLM} --max-new-tokens 48 --splits train,dev"
STAGE_1 = "--image-size 48 --batch-size 8 --epochs 10 --lr 5e-4 --lam 100 --start-at-mean"
STAGE_2 = "--epochs 10 --lr 3e-4"


@dataclass(frozen=True)
class Options(Flags):
    out: str = "runs/demo"
    """Where the demo writes, about 400 MB."""
    seed: int = 0
    """Decides the split and the training."""

    def check(self) -> None:
        super().check()
        require_not_negative(self, "seed")


def as_typed(name: str, flags: list[str]) -> str:
    """A command as the user would type it: installed, or in the checkout."""
    if __package__:
        program = f"mmslt-{name}"
    elif name == "standin":
        program = "python -m support.standin"
    else:
        program = f"python {name}.py"
    return f"{program} {shlex.join(flags)}"


def run(name: str, command: Callable[[list[str]], None], *flags: str) -> None:
    say(f"\n$ {as_typed(name, list(flags))}")
    command(list(flags))


def read_texts(path: Path) -> list[str]:
    """Each line has a clip's name, a tab and its sentence."""
    lines = files.read_text(path).splitlines()
    return [line.partition("\t")[2] for line in lines]


def print_row(label: str, cells: list[str]) -> None:
    print(label.ljust(16) + "".join(cell.rjust(9) for cell in cells))


def print_results(folder: Path, seed: int) -> None:
    translations = read_texts(folder / "test.txt")
    references = read_texts(folder / "test.ref.txt")
    print("\nSentences and signers never seen in training:")
    for translation, reference in zip(translations[:6], references, strict=False):
        print(f"  signed:     {reference}")
        print(f"  translated: {translation}")

    # A translation depends on its video alone, so shuffling these is as good as shuffling those.
    shuffled = random.Random(seed).sample(translations, len(translations))
    print()
    print_row("", [METRICS[name] for name in score(translations, references)])
    for label, hypotheses in {"test clips": translations, "videos shuffled": shuffled}.items():
        scores = score(hypotheses, references)
        print_row(label, [f"{value:.1f}" for value in scores.values()])
    print("The second row is what the sentence pattern earns without the right video.")
    print("The signers are synthetic.")


@cli.command
def main(argv: list[str]) -> None:
    args = cli.parse(Options, argv, __doc__)
    args.check()
    out = Path(args.out)
    data = out / "data"

    say("The signers are synthetic: drawings that perform 14 made-up signs, and no real language.")
    say("The first run downloads about 1.0 GB: SmolVLM-256M (the MLLM), BERT and ResNet18.")
    if not (data / "test.csv").exists():
        signers.write_dataset(data, args.seed)

    here = ["--out", str(out)]
    source = ["--data", str(data), "--lang", "en", "--fps", "25", *here]
    seed = ["--seed", str(args.seed)]
    run("standin", standin.main, *source, *seed)
    run("describe", describe, *source, *DESCRIBE.split())
    run("pretrain", pretrain, *source, *seed, "--lm", str(out / "lm"), *STAGE_1.split())
    run("finetune", finetune, *here, *STAGE_2.split())
    with redirect_stdout(sys.stderr):
        # The dev split's report shows descriptions, which the test clips never need.
        run("evaluate", evaluate, *here, "--split", "dev")
        run("evaluate", evaluate, *here, "--augmentation")

    print_results(out / "eval", args.seed)
    print(f"\nOpen {out / 'eval/test.html'} in a browser, and dev.html for the descriptions.")
    print("Then try:")
    print("  " + as_typed("translate", [str(data / "test/000"), *here]))


if __name__ == "__main__":
    main()
