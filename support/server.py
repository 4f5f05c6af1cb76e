"""Descriptions from an OpenAI-compatible server, with a fixed number of requests in flight."""

import base64, io, itertools, json, os, queue, re, time
from collections.abc import Iterator
from email.utils import mktime_tz, parsedate_tz
from multiprocessing.pool import ThreadPool
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen
from PIL import Image
from support.cli import UserError, first_line


class NoDescription(UserError):
    """The server works, but has nothing to say of this frame."""


def ask(job: Any, args: Any) -> tuple[int, str, bool]:
    """A job's id, its description, and whether that was cut at --max-new-tokens."""
    Image.fromarray(job.frames[0]).save(png := io.BytesIO(), "PNG", compress_level=1)  # lossless, as for a local MLLM
    image = {"url": "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()}
    content = [{"type": "image_url", "image_url": image}, {"type": "text", "text": args.prompt}]
    body = {"model": args.mllm, "max_tokens": args.max_new_tokens, "temperature": 0}
    body["messages"] = [{"role": "user", "content": content}]
    route = "" if "/chat/completions" in args.server else "/v1/chat/completions"
    url = re.sub(r"(/v1)?/*(?=\?|$)", route, args.server, count=1)
    request = Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    request.add_unredirected_header("Authorization", f"Bearer {os.environ.get('MMSLT_SERVER_KEY', 'none')}")
    wait = 0.0
    for attempt in range(args.retries + 1):
        time.sleep(wait)
        wait, kind = min(30, 2**attempt / 2), UserError
        try:
            with urlopen(request, timeout=args.timeout) as response:
                choice = json.load(response)["choices"][0]
            text, ending = (choice["message"]["content"] or "").strip(), choice.get("finish_reason")
            if text and ending not in ("content_filter", "abort", "error"):  # the last two are vLLM's
                return job.id, text, ending == "length"
            cause, kind = f"{'a partial' if text else 'an empty'} reply, ended by {ending}", NoDescription
        except HTTPError as error:
            cause = f"{error.code}: {' '.join(error.read(300).decode(errors='replace').split())}"
            if (error.code < 500 and error.code not in (408, 409, 429)) or "insufficient_quota" in cause:
                raise UserError(f"{args.server} refused the request for {job.where} ({cause}).") from None
            if date := parsedate_tz(after := error.headers.get("Retry-After", "")):  # it is a date, or seconds
                wait = max(wait, mktime_tz(date) - time.time())
            elif re.fullmatch(r"[0-9]{1,9}(\.[0-9]*)?", after):
                wait = max(wait, float(after))
        except Exception as error:  # refused, timed out, cut off, or not JSON
            cause = first_line(error)
    raise kind(f"{args.server} failed {args.retries + 1} times on {job.where} ({cause}); run again to resume.")


def describe(jobs: Iterator, args: Any, in_flight: int) -> Iterator[list[tuple[int, str, bool]]]:
    """Yield replies as they arrive, and send a new request for each, so that a slow one holds up no other."""
    if not args.server.startswith(("http://", "https://")):
        raise UserError("--server takes a URL such as http://127.0.0.1:8000/v1.")
    done: queue.SimpleQueue[Any] = queue.SimpleQueue()
    errors: list[Exception] = []
    waiting = answered = 0
    with ThreadPool(in_flight) as pool:  # its threads are daemons, so Ctrl-C need not wait for a stalled server
        while True:
            # A frame without a description stops no other, unless the server describes hardly any.
            if all(isinstance(error, NoDescription) for error in errors) and len(errors) <= in_flight + answered:
                for job in itertools.islice(jobs, in_flight - waiting):
                    pool.apply_async(ask, (job, args), {}, done.put, done.put)
                    waiting += 1
            if not waiting:
                break
            results = [done.get()] + [done.get() for _ in range(done.qsize())]
            errors += [result for result in results if isinstance(result, Exception)]
            yield (replies := [result for result in results if not isinstance(result, Exception)])
            waiting, answered = waiting - len(results), answered + len(replies)
    if errors:
        raise errors[0]
