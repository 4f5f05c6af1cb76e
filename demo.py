"""The whole method on drawn signers, in a few minutes on a laptop. It needs no data set and no GPU.

    python demo.py

It runs the same commands as a real experiment, with smaller models and frames, and prints each one.
Their made-up language has 14 signs. They sign DAY PLACE WEATHER STRENGTH, and the sentence runs the other way:
"heavy rain reaches the north on monday".
"""

import functools
import itertools
import random
import shlex
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated
from PIL import Image, ImageDraw
from describe import main as describe
from evaluate import METRICS, score
from evaluate import main as evaluate
from finetune import main as finetune
from pretrain import main as pretrain
from support import files, standin
from support.cli import Flags, command, say

MLLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
STAGE_1 = "--image-size 48 --batch-size 8 --epochs 10 --lr 5e-4 --lam 100 --start-at-mean"
STAGE_2 = "--epochs 10 --lr 3e-4"

# Where a hand can be, on a canvas of 100 x 100, for the arm on the picture's left: (elbow, hand).
ARM = {"down": ((33, 68), (34, 84)), "up": ((28, 38), (28, 17))}
ARM |= {"out": ((27, 53), (15, 44)), "chest": ((29, 66), (44, 59))}
# A sign is the two arms, and whether the hands are open.
DAYS = {"monday": "up down open", "tuesday": "down up open", "friday": "up up open", "sunday": "chest chest open"}
PLACES = {"north": "out down fist", "south": "down out fist", "coast": "out out fist", "hills": "up out fist"}
WEATHER = {"rain": "out up open", "snow": "chest up fist", "wind": "up chest fist", "fog": "chest out open"}
STRENGTHS = {"heavy": "out chest open", "light": "chest down fist"}
SIGNS = DAYS | PLACES | WEATHER | STRENGTHS
# A signer is a skin, a shirt, sleeves and a wall, and how far right and down of the centre they stand.
SIGNERS = ["#f0c090 #28406e #c03830 #dfe6ea -3 0", "#9a6238 #3f7048 #7a3c9c #efe6cf 3 3"]
UNSEEN = ["#c89060 #445a60 #a83a60 #e4e8dc 1 -1", "#dca878 #305060 #90386c #e8e2e6 -2 4"]  # who sign the test split


@functools.cache
def draw(sign: str, signer: str = SIGNERS[0], size: int = 192) -> Image.Image:
    skin, shirt, sleeve, wall, right, down = signer.split()
    image = Image.new("RGB", (400, 400), wall)
    pen = ImageDraw.Draw(image)

    def line(points: list[tuple[float, float]], colour: str, width: float) -> None:
        pen.line([(4 * x, 4 * y) for x, y in points], colour, round(4 * width), joint="curve")

    def disc(x: float, y: float, radius: float, colour: str) -> None:
        pen.circle((4 * x, 4 * y), 4 * radius, colour)

    pen.rounded_rectangle((152, 172, 248, 420), 24, shirt)
    for part in ((50, 28, 11.5, "#4a3020"), (50, 31, 10.5, skin), (46, 29, 1.3, "black"), (54, 29, 1.3, "black")):
        disc(*part)  # hair, face and eyes
    line([(46, 35), (50, 37), (54, 35)], "#903030", 1)
    *arms, hands = SIGNS[sign].split()
    for side, arm in zip((1, -1), arms, strict=True):
        shoulder, elbow, (x, y) = [(50 + side * (x - 50), y) for x, y in ((39, 48), *ARM[arm])]
        line([shoulder, elbow, (x, y)], sleeve, 7)
        for dx, dy in ((-7, -3), (-4, -8), (0, -9), (4, -8), (7, -3)) if hands == "open" else ():
            line([(x, y), (x + dx, y + dy)], skin, 2)
        disc(x, y, 5, skin)
    moved = image.rotate(0, translate=(4 * int(right), 4 * int(down)), fillcolor=wall)
    return moved.resize((size, size), Image.Resampling.LANCZOS)


def write_dataset(folder: Path, seed: int) -> None:
    """All 128 sentences, as folders of frames: 92 to train on, 12 for dev and 24 for test."""
    rng, utterances = random.Random(seed), list(itertools.product(DAYS, PLACES, WEATHER, STRENGTHS))
    rng.shuffle(utterances)
    for split, part in {"train": utterances[36:], "dev": utterances[24:36], "test": utterances[:24]}.items():
        rows = ["video,text\n"]
        for n, (day, place, weather, strength) in enumerate(part):
            clip = folder / split / f"{n:03}"
            clip.mkdir(parents=True, exist_ok=True)
            signer, pace = rng.choice(UNSEEN if split == "test" else SIGNERS), rng.randint(3, 5)
            held = [sign for sign in (day, place, weather, strength) for _ in range(pace + rng.randint(0, 1))]
            for t, sign in enumerate(held):
                draw(sign, signer).save(clip / f"{t:02}.png")
            rows.append(f"{split}/{n:03},{strength} {weather} reaches the {place} on {day}\n")
        files.write(folder / f"{split}.csv", "".join(rows))  # test.csv is last, and shows that the set is whole


@dataclass
class Options(Flags):
    out: Annotated[str, "where the demo writes, about 400 MB"] = "runs/demo"
    seed: Annotated[int, "decides the split and the training", ">= 0"] = 0


def typed(name: str, flags: list[str]) -> str:
    """A command as the user would type it: installed, or in the checkout."""
    script = "-m support.standin" if name == "standin" else f"{name}.py"
    return f"{f'mmslt-{name}' if __package__ else f'python {script}'} {shlex.join(flags)}"


def run(name: str, stage: Callable, *flags: str) -> None:
    say(f"\n$ {typed(name, list(flags))}")
    stage(flags)


@command
def main(args: Options) -> None:
    out, data, lm = Path(args.out), Path(args.out, "data"), Path(args.out, "lm")
    say("The signers are synthetic: drawings that perform a made-up language of 14 signs, and no real sign language.")
    say("The first run downloads about 1.0 GB: SmolVLM-256M (the MLLM), BERT and ResNet18.")
    if not (data / "test.csv").exists():
        write_dataset(data, args.seed)
    here, seed = ["--out", str(out)], ["--seed", str(args.seed)]
    source = ["--data", str(data), "--lang", "en", "--fps", "25", *here]
    run("standin", standin.main, *source, *seed)
    run("describe", describe, *source, "--mllm", MLLM, "--max-new-tokens", "48", "--splits", "train,dev")
    run("pretrain", pretrain, *source, *seed, "--lm", str(lm), *STAGE_1.split())
    run("finetune", finetune, *here, *STAGE_2.split())
    with redirect_stdout(sys.stderr):
        run("evaluate", evaluate, *here, "--split", "dev")  # for its report, as the test clips are never described
        run("evaluate", evaluate, *here, "--augmentation")
    tables = (files.read_text(out / "eval" / name).splitlines() for name in ("test.txt", "test.ref.txt"))
    translations, references = ([line.split("\t")[1] for line in table] for table in tables)
    print("\nSentences and signers never seen in training:")
    for translation, reference in list(zip(translations, references, strict=True))[:6]:
        print(f"  signed:     {reference}\n  translated: {translation}")
    # A translation depends on its video alone, so to shuffle the translations is to shuffle the videos.
    shuffled = random.Random(args.seed).sample(translations, len(translations))
    print(f"\n{'':16}" + "".join(f"{name:>9}" for name in METRICS.values()))
    for label, hypotheses in {"test clips": translations, "videos shuffled": shuffled}.items():
        print(f"{label:16}" + "".join(f"{value:9.1f}" for value in score(hypotheses, references).values()))
    print("The second row is what the sentence pattern earns without the right video. The signers are synthetic.")
    print(f"\nOpen {out / 'eval/test.html'} in a browser, and dev.html for the MLLM's descriptions. Then try:")
    print(f"  {typed('translate', [str(data / 'test/000'), *here])}")


if __name__ == "__main__":
    main()
