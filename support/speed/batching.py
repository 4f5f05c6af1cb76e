"""Batches of clips to translate: as large as memory allows, and split when one goes wrong."""

from collections.abc import Callable, Iterator
from itertools import batched

from support.errors import UserError, is_out_of_memory
from support.speed import memory

type Group = list[int]  # the indices of the clips in one batch

FRAMES_SHARE = 0.08  # of the device's memory, for the frames of one batch


def group_by_length(
    lengths: list[int], are_features: list[bool], batch_size: int, image_size: int
) -> list[Group]:
    """Clips of like lengths go together, so that there is little padding."""
    by_length = sorted(range(len(lengths)), key=lambda i: lengths[i])
    pictures = [i for i in by_length if not are_features[i]]
    features = [i for i in by_length if are_features[i]]  # which take next to no memory

    max_frames = FRAMES_SHARE * memory.device_bytes() / memory.input_bytes(image_size)
    groups: list[Group] = []
    frames = 0  # in the last group
    for i in pictures:
        if not groups or len(groups[-1]) == batch_size or frames + lengths[i] > max_frames:
            groups.append([])
            frames = 0
        groups[-1].append(i)
        frames += lengths[i]
    return groups + [list(group) for group in batched(features, batch_size)]


def run_in_groups[Result](
    run: Callable[[list[Group]], Iterator[list[Result]]], groups: list[Group], names: list[str]
) -> list[Result | UserError]:
    """The result of each clip, or its error, in the order of the indices.

    run(groups) yields the results of one group after another. If a group fails, it is halved, and
    `run` starts again from there. So an error ends up with the one clip that causes it.
    """
    results: dict[int, Result | UserError] = {}
    waiting = list(groups)
    while waiting:
        try:
            for group_results in run(list(waiting)):
                results.update(zip(waiting.pop(0), group_results, strict=True))
        except UserError as error:
            failed = waiting.pop(0)
            if len(failed) == 1:
                results[failed[0]] = error.with_traceback(None)  # which would hold on to the frames
            else:
                waiting = halves(failed) + waiting
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            if len(waiting[0]) == 1:
                [i] = waiting.pop(0)
                cause = f"the device ran out of memory on {names[i]}"
                results[i] = UserError(f"{cause}; free some, or cut the clip into sentences.")
            else:  # the later groups have longer clips, so they would not fit either
                waiting = [half for group in waiting for half in halves(group)]
    return [results[i] for i in sorted(results)]


def halves(group: Group) -> list[Group]:
    if len(group) == 1:
        return [group]
    middle = len(group) // 2
    return [group[:middle], group[middle:]]
