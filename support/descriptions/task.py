"""What a run of describe.py has to do: which clips, by which recipe, and into which store."""

import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

from transformers import AutoConfig

from support import files, hub, projection, ranks
from support.console import LEADER, say
from support.descriptions.authors import AuthorsDescriptions
from support.descriptions.jobs import Recipe
from support.descriptions.options import TaskOptions
from support.descriptions.sources import Descriptions, find_descriptions
from support.descriptions.store import FILE, NoDescriptions, Store
from support.descriptions.writer import ENCODER_SETTINGS, Writer
from support.errors import UserError
from support.reading import layouts
from support.reading.corpus import Corpus
from support.reading.shapes import typical_aspect
from support.splits import split_named

PROMPTS = tomllib.loads(Path(__file__).with_name("prompts.toml").read_text("utf-8"))
USUAL_TOWER_SIZE = 384  # the side of the picture that LLaVA-OneVision's vision tower sees


class Task:
    """`args` is describe.py's Options, and `typed` names those that were on the command line."""

    def __init__(self, args: TaskOptions, typed: set[str]) -> None:
        self.args = args
        self.folder = Path(args.out, "descriptions")
        self.corpus = Corpus(args)
        self.source: Descriptions | None = None
        if args.texts_from:
            self.source = find_descriptions(Path(args.texts_from))
        self.recipe = self.settle_recipe(typed)

    def settle_recipe(self, typed: set[str]) -> Recipe:
        recipe = Recipe.from_settings(asdict(self.args))
        recipe = replace(recipe, prompt=prompt_text(recipe.prompt))
        try:
            own = Store(self.folder).settings
        except NoDescriptions:
            own = {}

        # A store keeps its own size and shape of frames.
        if recipe.frame_size is None:
            size = own.get("frame_size", 0) if own else self.default_frame_size(recipe.mllm)
            recipe = replace(recipe, frame_size=size)
        if own and "fit" not in typed:
            recipe = replace(recipe, fit=own["fit"])
        if own:
            recipe = replace(recipe, aspect=own["aspect"])
        elif self.source is None:
            recipe = replace(recipe, aspect=self.training_aspect())
        if self.source is None:
            return recipe

        # The texts of --texts-from keep the settings that they were made with.
        settings = asdict(recipe)
        for name, value in self.source.settings.items():
            if name in ENCODER_SETTINGS:
                continue
            if name in typed and settings[name] != value:
                source = self.args.texts_from
                raise UserError(f"the texts in {source} were made with another {name}.")
            settings[name] = value
        return Recipe.from_settings(settings)

    def training_aspect(self) -> float | None:
        """The shape that pretrain.py will find. Only the first rank reads clips."""
        first_split = self.corpus.splits[0]
        aspect = typical_aspect(self.corpus.all_entries(first_split)) if LEADER else None
        return ranks.from_first(aspect)

    def default_frame_size(self, mllm: str) -> int | str:
        # The paper's data sets are described as in the paper.
        if self.corpus.layout is layouts.CSL_DAILY:
            return 256
        if self.corpus.layout is layouts.PHOENIX14T or self.source is not None:
            return 0

        # Other frames shrink to what the MLLM's vision tower sees.
        if self.args.server:
            return f"within {USUAL_TOWER_SIZE}"
        tower = getattr(hub.load(AutoConfig, mllm), "vision_config", None)
        return f"within {getattr(tower, 'image_size', USUAL_TOWER_SIZE)}"

    def splits(self) -> list[str]:
        """Those of --splits that the data set has, and that the authors' files have, if given."""
        words = re.findall(r"[^\s,;]+", self.args.splits) or [""]
        wanted = {split_named(word, "--splits") for word in words}
        if isinstance(self.source, AuthorsDescriptions):
            wanted &= set(self.source.splits)
        return [split for split in self.corpus.splits if split in wanted]

    @contextmanager
    def open_store(self) -> Iterator[Writer]:
        """Hold the store, with any texts of --texts-from in it. At the end, say what is new."""
        clips = self.corpus.clips(self.splits())
        path = self.folder / FILE

        with files.lock(self.folder), files.connect(path) as db:
            writer = Writer(db, path, self.recipe, clips)
            if isinstance(self.source, Store) and not self.source.path.samefile(path):
                writer.copy_texts(self.source.path)
            if isinstance(self.source, AuthorsDescriptions):
                writer.copy_authors_texts(self.source)
            if self.args.server:  # a store of format 1 may hold a server's blank replies
                writer.forget_blank_texts()
            yield writer

        new = f"{writer.new_texts} new descriptions and {writer.new_features} new features"
        say(f"{self.folder} covers {len(clips)} clips, with {new}.")
        limit = f"--max-new-tokens {self.recipe.max_new_tokens}"
        say(f"{writer.cut_texts} of the new descriptions were cut at {limit}.")
        if self.args.limit and writer.new_texts:
            self.tell_full_cost(writer)

    def tell_full_cost(self, writer: Writer) -> None:
        """It takes the rest of the data set to repeat its frames as often as the trial's clips."""
        store = Store(self.folder)
        store.check(writer.clips)
        texts = len({int(i) for ids in store.ids.values() for i in ids})
        seconds = texts * (writer.text_pace.each + writer.feature_pace.each)
        disk_bytes = texts * store.path.stat().st_size / store.count()
        cost = projection.Cost(seconds, disk_bytes)
        projection.tell_for_one_pass(self.corpus, self.splits(), writer.clips, cost, writer.clips)


def prompt_text(prompt: str) -> str:
    """--prompt is the number of one of the paper's, or a text."""
    number = prompt.strip()
    if not number.isdecimal():
        return prompt
    if number not in PROMPTS:
        raise UserError("--prompt takes 1 to 6, or a text.")
    return PROMPTS[number]
