"""describe.py --server, against servers that these tests start on 127.0.0.1."""

import base64
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
import zlib
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import call, clips_of, describe_flags, refusal, texts_of
from huggingface_hub import snapshot_download
from PIL import Image

import describe
from benchmarks import synthetic
from demo import MLLM
from support.files import connect
from support.reading.clips import read_frames
from support.signers import draw


@pytest.fixture
def server(inputs, tmp_path):
    """Answers with a checksum of the pixels, after acting out the troubles in its list."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            assert self.path == "/v1/chat/completions"
            with lock:
                httpd.requests.append((self.headers["Authorization"], request))
                trouble = httpd.troubles.pop(0) if httpd.troubles else 200
            if trouble in ("stall", "drop"):
                return over.wait(30) if trouble == "stall" else None
            if isinstance(trouble, threading.Barrier):
                trouble.wait(5)
            url = request["messages"][0]["content"][0]["image_url"]["url"]
            text = str(
                zlib.crc32(np.array(Image.open(BytesIO(base64.b64decode(url.split(",")[1])))))
            )
            if text == httpd.filtered:
                trouble = {"message": {"content": "I can"}, "finish_reason": "content_filter"}
            choice = (
                trouble
                if isinstance(trouble, dict)
                else {"message": {"content": text}, "finish_reason": "stop"}
            )
            self.send_response(trouble if isinstance(trouble, int) else 200)
            if httpd.retry_after:
                self.send_header("Retry-After", httpd.retry_after())
            self.end_headers()
            self.wfile.write(
                b"<html>" if trouble == "junk" else json.dumps({"choices": [choice]}).encode()
            )

        def log_message(self, *args):
            pass

    lock, over = threading.Lock(), threading.Event()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        httpd.requests, httpd.troubles, httpd.filtered, httpd.retry_after = [], [], None, None
        httpd.flags = [
            *describe_flags(inputs, tmp_path),
            "--server",
            f"http://127.0.0.1:{httpd.server_port}/v1",
            "--batch-size",
            4,
        ]
        threading.Thread(target=httpd.serve_forever).start()
        yield httpd
        over.set()
        httpd.shutdown()


def assert_each_frame_has_its_own_reply(inputs, out):
    for clip in clips_of(inputs / "data"):
        assert texts_of(out, clip) == [str(zlib.crc32(frame.copy())) for frame in read_frames(clip)]


def test_requests_run_together_survive_trouble_and_carry_no_token(
    inputs, tmp_path, server, monkeypatch
):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    together = threading.Barrier(4)
    server.troubles += [together] * 4 + [500, "stall", 200, "drop", 429, 200, "junk"]
    call(describe, *server.flags, "--timeout", 2)
    assert_each_frame_has_its_own_reply(inputs, tmp_path)
    assert len(server.requests) >= 105 + 5 and not together.broken
    assert {
        (key, request["temperature"], request["max_tokens"]) for key, request in server.requests
    } == {("Bearer none", 0, 6)}


def test_retries_are_bounded_and_the_work_so_far_is_kept(inputs, tmp_path, server):
    server.troubles += [200] * 10 + [503] * 2 + [404]
    assert "failed 2 times" in refusal(describe, *server.flags, "--retries", 1, "--batch-size", 1)
    assert "refused the request for frame 8 of train1 (404" in refusal(
        describe, *server.flags, "--batch-size", 1
    )
    call(describe, *server.flags)
    assert len(server.requests) == 105 + 3
    assert_each_frame_has_its_own_reply(inputs, tmp_path)


def test_blank_and_filtered_replies_are_retried_and_then_refused(inputs, tmp_path, server, capsys):
    server.troubles += [{"message": {"content": text}} for text in ("", " \n", None)]
    server.troubles += [{"message": {"content": "The per"}, "finish_reason": "abort"}]
    server.filtered = str(zlib.crc32(next(read_frames(clips_of(inputs / "data")[1], [4])).copy()))
    message = refusal(describe, *server.flags, "--retries", 2)
    assert "failed 3 times on frame 5 of train1" in message and "content_filter" in message
    server.filtered, server.requests[:] = None, []
    call(describe, *server.flags)
    assert len(server.requests) == 1  # the rest was kept
    assert_each_frame_has_its_own_reply(inputs, tmp_path)


def test_a_server_that_describes_nothing_is_given_up_on(server):
    server.troubles += [{"message": {"content": ""}}] * 105
    assert (
        "an empty reply" in refusal(describe, *server.flags, "--retries", 0)
        and len(server.requests) < 12
    )


def test_cut_replies_are_counted_and_stored_blanks_asked_for_again(
    inputs, tmp_path, server, capsys
):
    server.troubles += [{"message": {"content": "The person"}, "finish_reason": "length"}] * 3
    call(describe, *server.flags)
    assert "3 of the new descriptions were cut at --max-new-tokens 6" in capsys.readouterr().err
    with connect(tmp_path / "descriptions/descriptions.sqlite") as db:
        db.executescript(
            "UPDATE frames SET text = '' WHERE text = 'The person'"
        )  # format 1 could hold these
    call(describe, *server.flags)
    assert "3 new descriptions and 3 new features" in capsys.readouterr().err
    assert_each_frame_has_its_own_reply(inputs, tmp_path)


@pytest.mark.parametrize(
    "header", [lambda: "90", lambda: formatdate(time.time() + 90.5, usegmt=True)]
)
def test_retry_after_is_honoured(server, monkeypatch, header):
    waits, server.retry_after = [], header
    monkeypatch.setattr(
        "support.descriptions.server.time", SimpleNamespace(sleep=waits.append, time=time.time)
    )
    server.troubles += [429, 503]
    call(describe, *server.flags)
    assert [wait for wait in waits if wait] == pytest.approx([90, 90], abs=3)


def test_a_real_server_says_what_the_local_mllm_says(inputs, tmp_path):
    source = snapshot_download(MLLM, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    mllm = Path(
        shutil.copytree(
            source, tmp_path / "mllm", copy_function=lambda a, b: os.symlink(os.path.realpath(a), b)
        )
    )
    config = json.loads((mllm / "preprocessor_config.json").read_text()) | {
        "do_image_splitting": False
    }
    (mllm / "preprocessor_config.json").unlink()
    (mllm / "preprocessor_config.json").write_text(json.dumps(config))
    (tmp_path / "clip").mkdir()
    draw("monday").save(tmp_path / "clip/1.png")
    synthetic.write_table(tmp_path / "train.csv", [("clip", "monday")])
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    line = [
        sys.executable,
        "-m",
        "transformers.cli.transformers",
        "serve",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--dtype",
        "float32",
    ]
    with (tmp_path / "log").open("w") as log:
        process = subprocess.Popen(
            line, stdout=log, stderr=log, env=os.environ | {"HF_HUB_OFFLINE": "1"}
        )
    try:
        flags = ["--data", tmp_path, "--mllm", mllm, "--max-new-tokens", 10]
        call(describe, *describe_flags(inputs, tmp_path / "local"), *flags)
        for _ in range(120):
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0 or process.poll() is not None:
                    break
            time.sleep(0.5)
        call(
            describe,
            *describe_flags(inputs, tmp_path / "served"),
            *flags,
            "--server",
            f"http://127.0.0.1:{port}/v1",
            "--retries",
            1,
        )
    finally:
        process.kill()
        print((tmp_path / "log").read_text())
    [clip] = clips_of(tmp_path)
    assert texts_of(tmp_path / "served", clip) == texts_of(tmp_path / "local", clip) != [""]
