"""The examples and the manual, run as their readers would."""

import contextlib
import http.client
import json
import re
import socket
import subprocess
import sys

import PIL.Image
import pytest
from support import DEADLINE, OPENING, ROOT, STORY, eventually, run

EXAMPLES = ROOT / "bindings/python/examples"


@pytest.fixture(autouse=True)
def with_the_toy(monkeypatch):
    for name in ("MODEL", "DRAFTER"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def call(with_the_toy):
    """Starts the server, and gives a way to call it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, fd = listener.getsockname()[1], listener.fileno()
        command = [sys.executable, "-m", "uvicorn", "server:app", f"--app-dir={EXAMPLES}", f"--fd={fd}"]
        server = subprocess.Popen(command, pass_fds=[fd])

    @contextlib.contextmanager
    def call(path, **body):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=DEADLINE)) as connection:
            connection.request("POST" if body else "GET", path, json.dumps(body), {"content-type": "application/json"})
            with connection.getresponse() as response:
                yield response

    call.port = port
    yield call
    server.terminate()
    server.wait(DEADLINE)


def test_the_server(call):
    def active():
        with call("/status") as response:
            return json.load(response)["active"]

    with call("/generate", prompt=STORY, max_tokens=30, draft=7) as response:
        whole = json.load(response)
    assert whole["text"].startswith(OPENING) and whole["tokens_per_round"] > 1
    with call("/stream", prompt=[{"role": "user", "content": STORY}], max_tokens=30) as response:
        assert response.read().decode() == whole["text"]
    with call("/stream", prompt=STORY, draft="many") as response:
        assert (response.status, json.load(response)["kind"]) == (400, "invalid_input")

    with call("/stream", prompt=STORY, max_tokens=None, ignore_eos=True, draft=0) as response:
        assert response.read(3) == b"Ada" and active() == 1
    eventually(lambda: active() == 0, within=3)

    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", call.port)) as leaver:
        endless = {"prompt": STORY, "max_tokens": None, "ignore_eos": True, "draft": 0}
        leaver.request("POST", "/generate", json.dumps(endless), {"content-type": "application/json"})
        eventually(lambda: active() == 1)
    eventually(lambda: active() == 0, within=3)


def test_the_test_of_exactness():
    ran = run(sys.executable, "-m", "pytest", "-p", "no:cacheprovider", EXAMPLES / "test_exactness.py")
    assert ran.returncode == 0 and " 4 passed " in ran.stdout, ran.stdout


def test_tuning_the_draft_length(tmp_path):
    ran = run(sys.executable, EXAMPLES / "tune_draft_len.py", "--max-tokens=40", cwd=tmp_path)
    assert re.search(r"^ +7 +[\d.]+ +[2-8]\.\d\d$", ran.stdout, re.MULTILINE), ran.stdout + ran.stderr
    assert len(PIL.Image.open(tmp_path / "draft_len.png").getcolors(1 << 16)) > 2


def test_the_manual():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    ran = run(sys.executable, "-c", "\n".join(blocks))
    assert ran.returncode == 0 and OPENING in ran.stdout, ran.stderr
