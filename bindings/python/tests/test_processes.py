"""Ctrl-C, exits and forks, each in an interpreter of its own."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time

import pytest
from support import DEADLINE, OPENING, STORY, run, script

import redraft

COMMAND = [sys.executable, "-m", "redraft"]
# Its reply would take many minutes, and its drafter nearly always wants the GIL.
SLOW = """
import asyncio, atexit, threading, time

class Slow:
    def propose(self, context, draft):
        drafting.set()
        time.sleep(pause)
        draft.push(70)

drafting, pause = threading.Event(), 0.1
slow = {"ignore_eos": True, "draft": 1}
def load():
    return redraft.Engine.demo(Slow(), **CPU)
"""


@contextlib.contextmanager
def started(command, **settings):
    def as_in_a_terminal():
        # A shell makes what it starts in the background ignore Ctrl-C.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, preexec_fn=as_in_a_terminal, **pipes, **settings) as process:
        try:
            yield process
        finally:
            process.kill()


def interrupt(process):
    process.send_signal(signal.SIGINT)
    return process.communicate(timeout=DEADLINE)


@pytest.mark.parametrize(
    "call",
    [
        "engine.generate(STORY, **slow)",
        "list(stream := engine.stream(STORY, **slow))",
        # Its events come too quickly for a wait to time out.
        "pause = 0.02; list(stream := engine.stream(STORY, **slow))",
        "asyncio.run(engine.agenerate(STORY, **slow))",
        "redraft.testing.assert_drafted_equals_plain(engine, STORY, max_tokens=1500, **slow)",
    ],
)
def test_ctrl_c_stops_a_reply_and_the_engine_goes_on(call):
    code = f"""
engine = load()
threading.Thread(target=lambda: print(drafting.wait()), daemon=True).start()
try:
    {call}
except KeyboardInterrupt:
    print(engine.generate(STORY, stop=".", draft=0).text + ".")
"""
    with started(script(SLOW + code)) as process:
        assert process.stdout.readline() == "True\n"
        time.sleep(0.05)
        assert interrupt(process) == (OPENING + "\n", "")


def test_ctrl_c_stops_a_load_that_waits_for_the_hub(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as hub:
        hub.settimeout(DEADLINE)
        kept = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        own = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}", "HF_HUB_OFFLINE": "0"}
        own |= {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
        with started(script("redraft.Engine('hf:owner/model')"), env=kept | own) as process, hub.accept()[0]:
            began = time.monotonic()
            assert interrupt(process)[1].endswith("KeyboardInterrupt\n")
            assert time.monotonic() - began < 10


def test_an_exception_from_on_progress_ends_a_load(capfd):
    with pytest.raises(ZeroDivisionError):
        redraft.Engine.demo(backend="cpu", quantize="q4_k_m", on_progress=lambda _: 1 / 0)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    "code",
    [
        "stream = load().stream(STORY, **slow); drafting.wait()",
        "stream = load().stream(STORY, **slow); drafting.wait(); del stream",
        "threading.Thread(target=lambda: load().generate(STORY, **slow), daemon=True).start(); drafting.wait()",
        "async def main(): return await anext(stream)\nstream = load().stream(STORY, **slow); asyncio.run(main())",
        # An engine that is made after the package has closed all others.
        "atexit._clear(); stream = load().stream(STORY, **slow); drafting.wait()",
    ],
)
def test_an_engine_is_dropped_or_left_behind_while_its_drafter_runs(code):
    ended = run(*script(SLOW + code))
    assert (ended.returncode, ended.stderr) == (0, "")


def test_the_child_of_a_fork_is_refused_and_can_exit():
    code = """
        import os
        engine = redraft.Engine.demo(**CPU)
        if os.fork():
            print(os.wait()[1], engine.generate(STORY, stop=" the").text)
        else:
            try:
                engine.generate(STORY)
            except redraft.InvalidInputError as error:
                print(error)
    """
    assert (
        run(*script(code)).stdout == "an engine does not survive a fork; make it in the process that uses it\n0 Ada\n"
    )


def test_the_child_of_a_fork_can_make_its_own_engine_on_vulkan():
    code = """
        import os
        def answer():
            with redraft.Engine.demo(backend="vulkan", context=64, drafter="none") as engine:
                print(engine.generate(STORY, stop=" the").text)
        answer()
        if os.fork():
            os.wait()
        else:
            answer()
    """
    assert run(*script(code)).stdout == "Ada\nAda\n"


def test_closing_cancels_a_comparison_too():
    code = """
        import threading
        engine = redraft.Engine.demo(**CPU)
        def compare():
            try:
                redraft.testing.assert_drafted_equals_plain(engine, STORY, ignore_eos=True)
            except redraft.Error as error:
                print(error.kind)
        threading.Thread(target=compare).start()
        eventually(lambda: engine.status().active)
        queued = engine.stream(STORY, **ENDLESS)
        engine.close()
        assert queued.wait().finish_reason == "cancelled" and not queued.wait().tokens
    """
    ran = run(*script(code))
    assert (ran.returncode, ran.stdout) == (0, "shut_down\n"), ran.stderr


def test_the_command_runs_and_has_its_exit_codes():
    assert run(*COMMAND, "--version").stdout == f"redraft {redraft.__version__}\n"
    assert run(*COMMAND, "generate", "--backend=cpu", "-n20", STORY).stdout.startswith(OPENING)
    assert run(*COMMAND, "generate", "-m", b"no-such-model-\xff", STORY).returncode == 1
    assert run(*COMMAND, "generate", "--no-such-option").returncode == 2


def test_ctrl_c_stops_the_command():
    with started([*COMMAND, "generate", "--backend=cpu", "--ignore-eos", "--draft=0", STORY]) as process:
        assert process.stdout.read(3) == "Ada"
        assert "KeyboardInterrupt" not in interrupt(process)[1] and process.returncode == -signal.SIGINT
