"""Descriptions from an OpenAI-compatible server, with a fixed number of requests in flight."""

import base64
import io
import os
import time
from collections.abc import Iterator
from itertools import islice
from multiprocessing.pool import ThreadPool
from queue import SimpleQueue
from typing import Any

import numpy as np
from huggingface_hub import InferenceClient
from PIL import Image

from support.cli import UserError, first_line


def ask(frame: np.ndarray, args: Any) -> str:
    png = io.BytesIO()
    Image.fromarray(frame).save(png, "PNG", compress_level=1)  # lossless, so the server sees what a local MLLM would
    image = {
        "type": "image_url",
        "image_url": {"url": "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()},
    }
    messages = [{"role": "user", "content": [image, {"type": "text", "text": args.prompt}]}]
    key = os.environ.get("MMSLT_SERVER_KEY", "none")  # without a key, the client would send the user's hub token
    for attempt in range(args.retries + 1):
        time.sleep(min(30, (2**attempt - 1) / 2))
        try:
            with InferenceClient(base_url=args.server, api_key=key, timeout=args.timeout) as client:
                reply = client.chat_completion(messages, model=args.mllm, max_tokens=args.max_new_tokens, temperature=0)
            if isinstance(text := reply.choices[0].message.content, str):
                return text.strip()
            cause = "a reply without text"
        except Exception as error:  # refused, timed out, cut off, or not JSON
            cause, response = first_line(error), getattr(error, "response", None)
            if response is not None and 400 <= response.status_code < 500 and response.status_code not in (408, 429):
                answer = " ".join(response.text.split())[:200]
                raise UserError(f"{args.server} refused the request ({response.status_code}: {answer}).") from None
    raise UserError(f"{args.server} failed {args.retries + 1} times on one frame ({cause}); run again to resume.")


def describe(
    jobs: Iterator[tuple[int, list[np.ndarray]]], args: Any, in_flight: int
) -> Iterator[list[tuple[int, str]]]:
    """Yield replies as they arrive, and send a new request for each, so that a slow one holds up no other."""
    if not args.server.startswith(("http://", "https://")):
        raise UserError("--server takes a URL such as http://127.0.0.1:8000/v1.")
    done: SimpleQueue[Any] = SimpleQueue()
    waiting = 0
    with ThreadPool(in_flight) as pool:  # its threads are daemons, so Ctrl-C need not wait for a stalled server
        while True:
            for job in islice(jobs, in_flight - waiting):
                pool.apply_async(lambda i, frames: (i, ask(frames[0], args)), job, {}, done.put, done.put)
                waiting += 1
            if not waiting:
                return
            results = [done.get()] + [done.get() for _ in range(done.qsize())]
            waiting -= len(results)
            yield [result for result in results if not isinstance(result, Exception)]
            for error in (result for result in results if isinstance(result, Exception)):
                raise error
