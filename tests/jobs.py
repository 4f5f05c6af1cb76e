"""Commands in processes of their own.

A real command spends seconds on importing PyTorch and transformers. So most tests fork from a
server that has imported them, and nothing of this project. Each rank gets the environment that
torchrun would give it.
"""

import atexit
import gc
import multiprocessing
import os
import runpy
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parent.parent
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["preload"])


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


def run_script(words, environment, folder):
    import torch

    gc.freeze()  # or a collection would touch, and so copy, all that the server has imported
    os.fsync = lambda descriptor: None  # as in conftest.py
    sys.dont_write_bytecode = False  # so that the project is compiled once, and not in every job

    os.environ.clear()
    os.environ.update(environment)
    for number, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(Path(folder, name), os.O_WRONLY | os.O_APPEND), number)
    if "RANK" in environment:
        torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)  # for the loader's workers
    sys.argv = words
    sys.path.insert(0, os.path.dirname(words[0]))
    try:
        runpy.run_path(words[0], run_name="__main__")
    finally:
        atexit._run_exitfuncs()  # which multiprocessing would skip


def environments_of(ranks):
    """What torchrun would tell each rank. All of them take the first GPU, if there is one."""
    if ranks == 1:
        return [{}]
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks)}
    group["NCCL_SOCKET_IFNAME"] = "lo"
    # NCCL lets two ranks share a card only if it takes them for two machines.
    return [group | {"RANK": str(n), "NCCL_HOSTID": f"machine{n}"} for n in range(ranks)]


class Job:
    """With `real`, it is the command that a user types: python, or torchrun.

    With `fresh`, each rank is a new Python without torchrun. A fork could not use CUDA.
    """

    def __init__(self, script, *flags, ranks=1, real=False, fresh=False, **environment):
        self.folder = tempfile.TemporaryDirectory()
        self.real = real
        self.is_forked = not real and not fresh
        words = [str(word) for word in (ROOT / script, *flags)]
        for name in ("out", "err"):
            Path(self.folder.name, name).touch()

        if real and ranks > 1:
            torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1"
            words = [*torchrun.split(), "--nproc_per_node", str(ranks), *words]
        self.processes = []
        for of_rank in environments_of(1 if real else ranks):
            self.processes.append(self.start(words, os.environ | environment | of_rank))

    def start(self, words, environment):
        if self.is_forked:
            process = FORKS.Process(target=run_script, args=(words, environment, self.folder.name))
            process.start()
            return process
        with (
            open(Path(self.folder.name, "out"), "a") as out,
            open(Path(self.folder.name, "err"), "a") as err,
        ):
            line = [sys.executable, *words]
            return subprocess.Popen(
                line, stdout=out, stderr=err, env=environment, start_new_session=True
            )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.kill(self.everything())

    @property
    def stdout(self):
        return Path(self.folder.name, "out").read_text("utf-8")

    @property
    def stderr(self):
        return Path(self.folder.name, "err").read_text("utf-8", "replace")

    def codes(self):
        return [each.exitcode if self.is_forked else each.poll() for each in self.processes]

    def everything(self):
        """The processes that are left, with their ranks and workers."""
        found = []
        for process, code in zip(self.processes, self.codes(), strict=True):
            if code is None:
                with suppress(psutil.NoSuchProcess):
                    top = psutil.Process(process.pid)
                    found += [*top.children(recursive=True), top]
        return found

    def kill(self, processes, number=9):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def wait(self, *texts, seconds=400):
        """Whether it ends, or prints one of the texts, in that time."""
        deadline = time.monotonic() + seconds
        while None in self.codes() and not any(text in self.stderr for text in texts):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.02)
        return True


def launch(script, *flags, check=True, **options):
    with Job(script, *flags, **options) as job:
        assert job.wait() and not (check and any(job.codes())), job.stderr
    return job
