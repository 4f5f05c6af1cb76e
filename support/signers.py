"""The demo's data set: drawn signers, who perform a made-up language of 14 signs."""

import functools
import itertools
import random
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw

from support import files

Point = tuple[float, float]  # on a canvas of 100 x 100
SCALE = 4  # pixels to a unit of the canvas
FRAME_SIDE = 192

# The poses of the arm on the picture's left: where its elbow and its hand are.
SHOULDER = (39, 48)
ARMS = {
    "down": [(33, 68), (34, 84)],
    "up": [(28, 38), (28, 17)],
    "out": [(27, 53), (15, 44)],
    "chest": [(29, 66), (44, 59)],
}
FINGERTIPS = [(-7, -3), (-4, -8), (0, -9), (4, -8), (7, -3)]  # from the middle of an open hand


class Sign(NamedTuple):
    left: str  # the pose of the arm on the picture's left
    right: str
    hands: str  # "open" or "fist"


DAYS = {
    "monday": Sign("up", "down", "open"),
    "tuesday": Sign("down", "up", "open"),
    "friday": Sign("up", "up", "open"),
    "sunday": Sign("chest", "chest", "open"),
}
PLACES = {
    "north": Sign("out", "down", "fist"),
    "south": Sign("down", "out", "fist"),
    "coast": Sign("out", "out", "fist"),
    "hills": Sign("up", "out", "fist"),
}
WEATHER = {
    "rain": Sign("out", "up", "open"),
    "snow": Sign("chest", "up", "fist"),
    "wind": Sign("up", "chest", "fist"),
    "fog": Sign("chest", "out", "open"),
}
STRENGTHS = {
    "heavy": Sign("out", "chest", "open"),
    "light": Sign("chest", "down", "fist"),
}
SIGNS = DAYS | PLACES | WEATHER | STRENGTHS


class Signer(NamedTuple):
    skin: str
    shirt: str
    sleeves: str
    wall: str
    offset: tuple[int, int]  # from the centre


TRAINING_SIGNERS = [
    Signer("#f0c090", "#28406e", "#c03830", "#dfe6ea", offset=(-3, 0)),
    Signer("#9a6238", "#3f7048", "#7a3c9c", "#efe6cf", offset=(3, 3)),
]
TEST_SIGNERS = [
    Signer("#c89060", "#445a60", "#a83a60", "#e4e8dc", offset=(1, -1)),
    Signer("#dca878", "#305060", "#90386c", "#e8e2e6", offset=(-2, 4)),
]


def scaled(point: Point) -> Point:
    x, y = point
    return SCALE * x, SCALE * y


def line(pen: ImageDraw.ImageDraw, points: list[Point], colour: str, width: int) -> None:
    pen.line([scaled(point) for point in points], colour, SCALE * width, joint="curve")


def disc(pen: ImageDraw.ImageDraw, centre: Point, radius: float, colour: str) -> None:
    pen.circle(scaled(centre), SCALE * radius, colour)


def draw_arm(pen: ImageDraw.ImageDraw, joints: list[Point], hands: str, signer: Signer) -> None:
    line(pen, joints, signer.sleeves, width=7)
    x, y = joints[-1]
    if hands == "open":
        for dx, dy in FINGERTIPS:
            line(pen, [(x, y), (x + dx, y + dy)], signer.skin, width=2)
    disc(pen, (x, y), 5, signer.skin)


@functools.cache
def draw(word: str, signer: Signer = TRAINING_SIGNERS[0]) -> Image.Image:
    """One frame, in which the signer holds the sign for this word."""
    image = Image.new("RGB", (100 * SCALE, 100 * SCALE), signer.wall)
    pen = ImageDraw.Draw(image)
    pen.rounded_rectangle([scaled((38, 43)), scaled((62, 105))], 6 * SCALE, signer.shirt)
    disc(pen, (50, 28), 11.5, "#4a3020")  # hair
    disc(pen, (50, 31), 10.5, signer.skin)  # face
    disc(pen, (46, 29), 1.3, "black")  # eyes
    disc(pen, (54, 29), 1.3, "black")
    line(pen, [(46, 35), (50, 37), (54, 35)], "#903030", width=1)  # mouth

    sign = SIGNS[word]
    left: list[Point] = [SHOULDER, *ARMS[sign.left]]
    to_mirror = [SHOULDER, *ARMS[sign.right]]
    right: list[Point] = [(100 - x, y) for x, y in to_mirror]
    draw_arm(pen, left, sign.hands, signer)
    draw_arm(pen, right, sign.hands, signer)

    dx, dy = signer.offset
    moved = image.rotate(0, translate=(SCALE * dx, SCALE * dy), fillcolor=signer.wall)
    return moved.resize((FRAME_SIDE, FRAME_SIDE), Image.Resampling.LANCZOS)


def write_clip(folder: Path, words: tuple[str, ...], signer: Signer, rng: random.Random) -> None:
    """Each sign is held for three to six frames."""
    pace = rng.randint(3, 5)
    frames = []
    for word in words:
        frames += [draw(word, signer)] * (pace + rng.randint(0, 1))

    folder.mkdir(parents=True, exist_ok=True)
    for t, frame in enumerate(frames):
        frame.save(folder / f"{t:02}.png")


def write_dataset(folder: Path, seed: int) -> None:
    """All 128 sentences, as folders of frames: 92 to train on, 12 for dev and 24 for test."""
    rng = random.Random(seed)
    utterances = list(itertools.product(DAYS, PLACES, WEATHER, STRENGTHS))
    rng.shuffle(utterances)

    # test.csv is written last, and so shows that the set is whole.
    splits = {"train": utterances[36:], "dev": utterances[24:36], "test": utterances[:24]}
    for split, part in splits.items():
        signers = TEST_SIGNERS if split == "test" else TRAINING_SIGNERS
        rows = ["video,text\n"]
        for number, words in enumerate(part):
            name = f"{split}/{number:03}"
            write_clip(folder / name, words, rng.choice(signers), rng)
            day, place, weather, strength = words
            rows.append(f"{name},{strength} {weather} reaches the {place} on {day}\n")
        files.write(folder / f"{split}.csv", "".join(rows))
