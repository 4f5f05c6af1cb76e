"""Keeping the MLLM busy: batches are shared among the ranks, and each is prepared ahead."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import NamedTuple, Protocol

import torch
from transformers import BatchFeature

from support import ranks
from support.descriptions import server
from support.descriptions.jobs import Description, Job, Recipe
from support.descriptions.options import TaskOptions
from support.errors import is_out_of_memory

BATCH_SIZE = 64  # on a GPU, and for a server
CPU_BATCH_SIZE = 32


class Describer(Protocol):
    """describe.py's MLLM."""

    def prepare(self, jobs: list[Job]) -> BatchFeature: ...

    def describe(self, inputs: BatchFeature) -> list[Description]: ...


class Prepared(NamedTuple):
    jobs: list[Job]
    inputs: BatchFeature


def describe(
    jobs: Iterator[Job], load_mllm: Callable[[], Describer], recipe: Recipe, args: TaskOptions
) -> Iterator[dict[int, Description]]:
    """Yield the descriptions a batch at a time, each under its job's id."""
    if args.server:
        return server.describe(jobs, recipe, args, in_flight=args.batch_size or BATCH_SIZE)
    default = BATCH_SIZE if torch.cuda.is_available() else CPU_BATCH_SIZE
    return Pipeline(jobs, load_mllm, args.batch_size or default).run()


def help_first_rank(load_mllm: Callable[[], Describer], recipe: Recipe, args: TaskOptions) -> None:
    """Describe this rank's share of the first rank's jobs, until there are no more."""
    for _ in describe(iter([]), load_mllm, recipe, args):
        pass


class Pipeline:
    """Every rank runs one, and only that of the first has jobs."""

    def __init__(
        self, jobs: Iterator[Job], load_mllm: Callable[[], Describer], batch_size: int
    ) -> None:
        self.jobs = jobs
        self.load_mllm = load_mllm
        self.batch_size = batch_size
        self.fits = batch_size  # how many jobs the device holds, as far as is known

    def run(self) -> Iterator[dict[int, Description]]:
        batches = self.fetch()
        with ThreadPoolExecutor(max_workers=1) as thread:
            while batches is not None:
                # The next frames are decoded and prepared while the MLLM works on these.
                coming = thread.submit(self.fetch)
                mine = self.answer(batches)
                batches = coming.result()

                # Only now, because one thread at a time may use the store or talk to other ranks.
                descriptions: dict[int, Description] = {}
                for theirs in ranks.from_each(mine):
                    descriptions |= theirs
                yield descriptions

    def fetch(self) -> list[Prepared] | None:
        """This rank's share of the next jobs, or None if no rank has any left."""
        jobs = list(islice(self.jobs, self.batch_size * ranks.SIZE))
        jobs = ranks.from_first(jobs)
        if not jobs:
            return None
        return self.prepare(list(ranks.share(jobs)))

    def prepare(self, jobs: list[Job]) -> list[Prepared]:
        """The jobs, in batches that fit."""
        size = self.fits  # read once, because the other thread may lower it
        batches = [jobs[start : start + size] for start in range(0, len(jobs), size)]
        return [Prepared(batch, self.load_mllm().prepare(batch)) for batch in batches]

    def answer(self, batches: list[Prepared]) -> dict[int, Description]:
        descriptions: dict[int, Description] = {}
        for batch in batches:
            replies = self.attempt(batch)
            if replies is None:
                descriptions |= self.answer(self.prepare(batch.jobs))
                continue
            for job, reply in zip(batch.jobs, replies, strict=True):
                descriptions[job.id] = reply
        return descriptions

    def attempt(self, batch: Prepared) -> list[Description] | None:
        """The batch's descriptions, or None if the device cannot hold so many."""
        if len(batch.jobs) > self.fits:
            return None
        try:
            return self.load_mllm().describe(batch.inputs)
        except RuntimeError as error:
            if len(batch.jobs) == 1 or not is_out_of_memory(error):
                raise
            self.fits = len(batch.jobs) // 2
            return None
