"""A drawn signer and a made-up sign language of 14 signs, for the demo.

It signs DAY PLACE WEATHER STRENGTH, and the sentence runs the other way: "heavy rain reaches the north on monday".
"""

import io
import itertools
import random
from pathlib import Path

from PIL import Image, ImageDraw

from support import files

# Where a hand can be, on a canvas of 100 x 100, for the arm on the picture's left: (elbow, hand).
ARM = {
    "down": ((33, 68), (34, 84)),
    "up": ((28, 38), (28, 17)),
    "out": ((27, 53), (15, 44)),
    "chest": ((29, 66), (44, 59)),
}
# A sign is the two arms and whether the hands are open.
SIGNS = {
    "monday": ("up", "down", True),
    "tuesday": ("down", "up", True),
    "friday": ("up", "up", True),
    "sunday": ("chest", "chest", True),
    "north": ("out", "down", False),
    "south": ("down", "out", False),
    "coast": ("out", "out", False),
    "hills": ("up", "out", False),
    "rain": ("out", "up", True),
    "snow": ("chest", "up", False),
    "wind": ("up", "chest", False),
    "fog": ("chest", "out", True),
    "heavy": ("out", "chest", True),
    "light": ("chest", "down", False),
}
SKIN, SHIRT, SLEEVE, WALL = "#f0c090", "#28406e", "#c03830", "#dfe6ea"


def draw(sign: str, size: int = 192) -> Image.Image:
    image = Image.new("RGB", (400, 400), WALL)
    pen = ImageDraw.Draw(image)

    def line(points: list[tuple[float, float]], colour: str, width: float) -> None:
        pen.line([(4 * x, 4 * y) for x, y in points], colour, round(4 * width), joint="curve")

    def disc(x: float, y: float, radius: float, colour: str) -> None:
        pen.circle((4 * x, 4 * y), 4 * radius, colour)

    pen.rounded_rectangle((152, 172, 248, 420), 24, SHIRT)
    disc(50, 28, 11.5, "#4a3020")
    disc(50, 31, 10.5, SKIN)
    disc(46, 29, 1.3, "black")
    disc(54, 29, 1.3, "black")
    line([(46, 35), (50, 37), (54, 35)], "#903030", 1)
    *arms, is_open = SIGNS[sign]
    for side, arm in zip((1, -1), arms, strict=True):
        shoulder, elbow, (x, y) = [(50 + side * (x - 50), y) for x, y in ((39, 48), *ARM[arm])]
        line([shoulder, elbow, (x, y)], SLEEVE, 7)
        for dx, dy in ((-7, -3), (-4, -8), (0, -9), (4, -8), (7, -3)) if is_open else ():
            line([(x, y), (x + dx, y + dy)], SKIN, 2)
        disc(x, y, 5, SKIN)
    return image.resize((size, size), Image.Resampling.LANCZOS)


def write_dataset(folder: Path, seed: int) -> None:
    """All 128 sentences, as folders of frames: 92 to train on, 12 for dev and 24 for test."""
    rng, signs, pictures = random.Random(seed), list(SIGNS), {}
    for sign in signs:
        draw(sign).save(png := io.BytesIO(), "PNG")
        pictures[sign] = png.getvalue()
    utterances = list(itertools.product(signs[:4], signs[4:8], signs[8:12], signs[12:]))
    rng.shuffle(utterances)
    for split, part in {"train": utterances[36:], "dev": utterances[24:36], "test": utterances[:24]}.items():
        rows = ["video,text\n"]
        for n, (day, place, weather, strength) in enumerate(part):
            clip = folder / split / f"{n:03}"
            clip.mkdir(parents=True, exist_ok=True)
            held = [sign for sign in (day, place, weather, strength) for _ in range(rng.randint(4, 6))]
            for t, sign in enumerate(held):
                (clip / f"{t:02}.png").write_bytes(pictures[sign])
            rows.append(f"{split}/{n:03},{strength} {weather} reaches the {place} on {day}\n")
        files.write(folder / f"{split}.csv", "".join(rows))  # test.csv is last, and shows that the set is whole
