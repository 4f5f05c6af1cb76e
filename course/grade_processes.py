"""Running a student's code in processes of its own, so that a crash or a hang costs one part."""

import json
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

Numbers = dict[str, Any]  # by name: each a number, or a tensor or nested list of them
FORKS = multiprocessing.get_context("fork")
MAX_PRINTED = 2000  # bytes of what a part prints that are shown


class NoAnswer(Exception):
    """The code raised an error, broke a rule of its task, took too long, or ended its process."""


def write_answer(work: Callable[[], Numbers], file: Path) -> None:
    """In a child process: write the numbers that `work` returns, or the error that it raises."""
    try:
        numbers = {}
        for name, value in work().items():
            plain = value.tolist() if torch.is_tensor(value) else value
            numbers[name] = np.array(plain, dtype=float).tolist()
        file.write_text(json.dumps({"numbers": numbers}))
    except NoAnswer as error:
        file.write_text(json.dumps({"error": str(error)}))
    except Exception as error:
        message = f"{type(error).__name__}: {error}"[:300]
        file.write_text(json.dumps({"error": message + place_of(error)}))


def place_of(error: Exception) -> str:
    """The last line of the student's code that ran before an error."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        file = Path(frame.filename)
        if file.is_relative_to(sys.path[0]) and "site-packages" not in file.parts:
            return "" if file.name.startswith("grade") else f" ({file.name}, line {frame.lineno})"
    return ""


def read_answer(file: Path) -> Numbers:
    try:
        answer = json.loads(file.read_text())
    except (OSError, ValueError):
        raise NoAnswer("it ended without an answer") from None
    if "error" in answer:
        raise NoAnswer(answer["error"])
    return answer["numbers"]


def run(work: Callable[[], Numbers], source: Path, seconds: float) -> Numbers:
    """The result of `work`, in a process that imports the code in the folder `source`."""
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "answer.json")
        reading_end, writing_end = os.pipe()

        def child() -> None:
            os.setsid()  # a process group, so that whatever it starts can be ended with it
            os.chdir(scratch)
            os.dup2(writing_end, sys.stdout.fileno())
            os.dup2(writing_end, sys.stderr.fileno())
            sys.path[0] = str(source)
            sys.dont_write_bytecode = True
            torch.set_num_threads(1)
            write_answer(work, file)

        process = FORKS.Process(target=child)
        process.start()
        ended = show_output(process, reading_end, seconds)
        assert process.pid is not None
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()
        os.close(reading_end)
        os.close(writing_end)

        if not ended and not file.exists():
            raise NoAnswer(f"it took over {seconds:g} seconds")
        return read_answer(file)


def show_output(process: BaseProcess, pipe: int, seconds: float) -> bool:
    """Wait for the process, and show the start of what it prints. Whether it ended in time."""
    deadline = time.monotonic() + seconds
    printed = b""
    ended = False
    while not ended and time.monotonic() < deadline:
        ready = wait([pipe, process.sentinel], timeout=deadline - time.monotonic())
        ended = process.sentinel in ready
        if pipe in ready:
            printed = (printed + os.read(pipe, 2**16))[:MAX_PRINTED]

    if len(printed) == MAX_PRINTED:
        printed += b"\n(The rest of what this part printed is left out.)\n"
    sys.stderr.write(printed.decode(errors="replace"))
    return ended


def on_two_ranks(work: Callable[[int], Numbers]) -> Numbers:
    """The results of work(rank) in two processes."""
    from support import ranks

    folder = Path(tempfile.mkdtemp(dir=os.getcwd()))

    def child(rank: int) -> None:
        ranks.RANK = rank
        ranks.SIZE = 2
        dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
        write_answer(lambda: work(rank), folder / str(rank))

    processes = [FORKS.Process(target=child, args=(rank,)) for rank in (0, 1)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()

    numbers = {}
    for rank in (0, 1):
        for name, value in read_answer(folder / str(rank)).items():
            numbers[f"{name} on rank {rank}"] = value
    return numbers
