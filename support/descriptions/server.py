"""Descriptions from an OpenAI-compatible server, with a fixed number of requests in flight."""

import base64
import io
import json
import os
import queue
import re
import time
from collections.abc import Iterator
from email.utils import mktime_tz, parsedate_tz
from itertools import islice
from multiprocessing.pool import ThreadPool
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

from PIL import Image

from support.descriptions.jobs import Description, Job, Recipe
from support.descriptions.options import TaskOptions
from support.errors import UserError, first_line

RETRY_STATUSES = (408, 409, 429)  # and all from 500 on
UNFINISHED = ("content_filter", "abort", "error")  # finish reasons. The last two are vLLM's.
MAX_PAUSE = 30  # seconds between tries, unless the server asks for more


class Failure(Exception):
    """A failure that is worth another try."""

    def __init__(self, cause: str, retry_after: float = 0.0) -> None:
        super().__init__(cause)
        self.retry_after = retry_after


class BlankReply(Failure):
    """The server works, but has nothing to say of this frame."""


class FrameNotDescribed(UserError):
    """The last try for a frame got a BlankReply."""


def describe(
    jobs: Iterator[Job], recipe: Recipe, args: TaskOptions, in_flight: int
) -> Iterator[dict[int, Description]]:
    """Yield replies as they arrive, and send a request for each. A slow one holds up no other."""
    arrived: queue.SimpleQueue[tuple[int, Description] | BaseException] = queue.SimpleQueue()
    errors: list[BaseException] = []
    waiting = 0
    answered = 0

    # This pool's threads are daemons, so Ctrl-C need not wait for a server that has stalled.
    with ThreadPool(in_flight) as pool:
        while True:
            # A frame without a description stops no other, unless hardly any frame gets one.
            only_blanks = all(isinstance(error, FrameNotDescribed) for error in errors)
            if only_blanks and len(errors) <= in_flight + answered:
                for job in islice(jobs, in_flight - waiting):
                    task = (job, recipe, args)
                    pool.apply_async(ask, task, callback=arrived.put, error_callback=arrived.put)
                    waiting += 1
            if waiting == 0:
                break

            # Wait for one outcome, and take any others that are there by then.
            outcomes = [arrived.get()]
            while not arrived.empty():
                outcomes.append(arrived.get())
            waiting -= len(outcomes)

            descriptions = {}
            for outcome in outcomes:
                if isinstance(outcome, BaseException):
                    errors.append(outcome)
                else:
                    job_id, description = outcome
                    descriptions[job_id] = description
            answered += len(descriptions)
            yield descriptions

    if errors:
        raise errors[0]


def ask(job: Job, recipe: Recipe, args: TaskOptions) -> tuple[int, Description]:
    """A job's id and description, after as many tries as --retries allows."""
    request = make_request(job, recipe, str(args.server))
    pause = 0.0
    for attempt in range(args.retries + 1):
        time.sleep(pause)
        try:
            return job.id, send(request, job, args)
        except Failure as failure:
            last_failure = failure
            pause = max(min(2**attempt / 2, MAX_PAUSE), failure.retry_after)

    cause = f"{args.server} failed {args.retries + 1} times on {job.where} ({last_failure})"
    message = f"{cause}; run again to resume."
    if isinstance(last_failure, BlankReply):
        raise FrameNotDescribed(message)
    raise UserError(message)


def make_request(job: Job, recipe: Recipe, server: str) -> Request:
    png = io.BytesIO()  # lossless, so that the server sees what a local MLLM would
    Image.fromarray(job.frames[0]).save(png, "PNG", compress_level=1)
    image_url = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()

    content = [
        {"type": "image_url", "image_url": {"url": image_url}},
        {"type": "text", "text": recipe.prompt},
    ]
    body = {
        "model": recipe.mllm,
        "messages": [{"role": "user", "content": content}],
        "max_tokens": recipe.max_new_tokens,
        "temperature": 0,
    }
    request = Request(endpoint(server), data=json.dumps(body).encode())
    request.add_header("Content-Type", "application/json")
    # "Unredirected", so that the key goes to no other host.
    key = os.environ.get("MMSLT_SERVER_KEY", "none")
    request.add_unredirected_header("Authorization", f"Bearer {key}")
    return request


def endpoint(server: str) -> str:
    """The whole URL of chat completions, from one that may end at the host or at /v1."""
    url = urlsplit(server)
    path = url.path.rstrip("/")
    if "/chat/completions" not in path:
        path = path.removesuffix("/v1") + "/v1/chat/completions"
    query = f"?{url.query}" if url.query else ""
    return f"{url.scheme}://{url.netloc}{path}{query}"


def send(request: Request, job: Job, args: TaskOptions) -> Description:
    """One try."""
    try:
        with urlopen(request, timeout=args.timeout) as response:
            choice = json.load(response)["choices"][0]
        text = (choice["message"]["content"] or "").strip()
    except HTTPError as error:
        message = error.read(300).decode(errors="replace")
        cause = f"{error.code}: {' '.join(message.split())}"
        can_retry = error.code >= 500 or error.code in RETRY_STATUSES
        if not can_retry or "insufficient_quota" in cause:
            refusal = f"{args.server} refused the request for {job.where}"
            raise UserError(f"{refusal} ({cause}).") from None
        raise Failure(cause, seconds_until(error.headers.get("Retry-After", ""))) from None
    except Exception as error:  # refused, timed out, cut off, or not the JSON of a reply
        raise Failure(first_line(error)) from None

    ending = choice.get("finish_reason")
    if not text:
        raise BlankReply(f"an empty reply, ended by {ending}")
    if ending in UNFINISHED:
        raise BlankReply(f"a partial reply, ended by {ending}")
    return Description(text, is_cut=ending == "length")


def seconds_until(retry_after: str) -> float:
    """The header Retry-After holds a number of seconds, or a date."""
    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]*)?", retry_after):
        return float(retry_after)
    date = parsedate_tz(retry_after)
    return mktime_tz(date) - time.time() if date else 0.0
