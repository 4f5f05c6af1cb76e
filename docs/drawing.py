"""How walkthrough.ipynb shows source code, shapes and pictures. None of it is the method."""

import inspect
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from IPython.display import Markdown, display
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from torch import Tensor

WIDTH = 9  # of a picture, in inches
plt.rcParams.update({"figure.constrained_layout.use": True, "font.size": 10})


def source(*functions: Callable[..., Any]) -> None:
    """Each function as it stands in its file."""
    for function in functions:
        place = f"`{function.__qualname__}`, in `{function.__module__.replace('.', '/')}.py`:"
        code = textwrap.dedent(inspect.getsource(function))
        display(Markdown(f"{place}\n\n```python\n{code}```"))


def shapes(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        print(f"{name:10}{tuple(tensor.shape)}")


def numbers(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy()


def draw_frames(axes: Axes, frames: Tensor) -> None:
    """uint8 (T, 3, S, S), side by side."""
    axes.imshow(np.hstack(list(numbers(frames).transpose(0, 2, 3, 1))))
    axes.set(xticks=[], yticks=[])


def strips(rows: dict[str, Tensor]) -> None:
    """A row of frames under each title."""
    longest = max(len(frames) for frames in rows.values())
    height = len(rows) * (WIDTH / longest + 0.35)
    _, panels = plt.subplots(len(rows), figsize=(WIDTH, height), squeeze=False)
    for [axes], (title, frames) in zip(panels, rows.items(), strict=True):
        draw_frames(axes, frames)
        axes.set_title(title, loc="left")
    plt.show()


def captioned(frames: Tensor, texts: Sequence[str]) -> None:
    _, panels = plt.subplots(1, len(texts), figsize=(WIDTH, 4))
    for axes, frame, text in zip(panels, frames, texts, strict=True):
        draw_frames(axes, frame.unsqueeze(0))
        axes.set_anchor("N")
        caption = textwrap.fill(text, 30)
        axes.text(0, -0.05, caption, va="top", size=9, transform=axes.transAxes, parse_math=False)
    plt.show()


def matrices(
    panels: dict[str, Tensor], rows: str, columns: str, mark_largest: bool = False
) -> None:
    """Side by side, on one scale that runs from blue, below zero, to red."""
    limit = max(matrix.abs().max().item() for matrix in panels.values())
    figure, all_axes = plt.subplots(1, len(panels), figsize=(WIDTH, 3.8), sharey=True)
    for axes, (title, matrix) in zip(all_axes, panels.items(), strict=True):
        image = axes.imshow(numbers(matrix), cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto")
        axes.set(title=title, xlabel=columns)
        if mark_largest:  # of each row
            axes.plot(numbers(matrix.argmax(dim=1)), range(len(matrix)), "wo", markeredgecolor="k")
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    all_axes[0].set_ylabel(rows)
    figure.colorbar(image, ax=all_axes)
    plt.show()


def under_frames(frames: Tensor, weights: Tensor, labels: Sequence[str], columns: str) -> None:
    """The clip, and below it a row of weights over time for each label."""
    heights = [WIDTH / len(frames), 0.35 * len(labels)]
    _, (top, below) = plt.subplots(2, figsize=(WIDTH, sum(heights) + 0.7), height_ratios=heights)
    draw_frames(top, frames)
    below.imshow(numbers(weights), cmap="Blues", vmin=0, aspect="auto")
    below.set_yticks(range(len(labels)), labels)
    below.set(xticks=range(weights.shape[1]), xlabel=columns)
    plt.show()


def beam_tree(steps: list[Any], word_of: Callable[[int], str], chosen: list[int]) -> None:
    """`steps` has the Beams of one clip after each word. `chosen` is the translation's tokens."""
    _, axes = plt.subplots(figsize=(WIDTH + 1, 3.2))
    for x, beams in enumerate(steps):
        for rank, tokens in enumerate(beams.tokens[0].tolist()):
            is_chosen = tokens == chosen[: len(tokens)]
            colour = "tab:red" if is_chosen else "grey"
            if x > 0:
                parent = beams.parents[0, rank].item()
                axes.plot([x - 1, x], [parent, rank], color=colour)

            label = f"{word_of(tokens[-1])}\n{beams.scores[0, rank]:.1f}"
            box = {"boxstyle": "round", "facecolor": "white", "edgecolor": colour}
            axes.text(x, rank, label, ha="center", va="center", size=9, bbox=box)

    width = steps[-1].tokens.shape[1]
    axes.set(xlim=(-0.5, len(steps) - 0.5), ylim=(width - 0.5, -0.5))
    axes.set_axis_off()
    plt.show()
