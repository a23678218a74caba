import dataclasses
import sys
import threading
import time
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import gemma_jax as gj
from gemma_jax import progress
from gemma_jax.api import load
from gemma_jax.cli.main import main
from gemma_jax.progress import Notice, progress_bar


def draws(capsys, shown=True):
    with progress_bar(total=3, shown=shown, unit="row") as bar:
        for _ in range(3):
            time.sleep(0.15)
            bar.update()
    return capsys.readouterr().err.count("\r")


@pytest.fixture(autouse=True)
def outside_a_notebook(monkeypatch):
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)


def test_a_pipe_gets_only_the_first_and_last_draws(capsys):
    assert draws(capsys) == 2


def test_a_terminal_gets_the_draws_between(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert draws(capsys) > 2


def test_a_notebook_gets_the_draws_between(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel", None)
    assert draws(capsys) > 2


def test_a_hidden_bar_writes_nothing(capsys):
    assert draws(capsys, shown=False) == 0


class Clock:
    """Time that passes only in `sleep`, with timers that go by it."""

    def __init__(self):
        self.now, self.timers = 1000.0, {}

    def timer(self, seconds, function):
        key = object()
        return SimpleNamespace(
            start=lambda: self.timers.update({key: (self.now + seconds, function)}),
            cancel=lambda: self.timers.pop(key, None),
        )

    def sleep(self, seconds):
        self.now += seconds
        for key, (due, function) in list(self.timers.items()):
            if due <= self.now and self.timers.pop(key, None):
                function()


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(progress, "NOTICE_SECONDS", 2.0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(threading, "Timer", clock.timer)
    monkeypatch.setattr(progress, "_compiling", Notice("Compiling..."))
    yield clock
    assert not clock.timers


@pytest.fixture
def each_program_takes(clock):
    """Sets the seconds that compiling takes on that clock."""
    progress.announce_compiling()
    cost = [0]

    def compile_slowly(event, value, **details):
        if event.endswith("backend_compile_duration"):
            clock.sleep(cost[-1])

    jax.monitoring.register_scalar_listener(compile_slowly)
    yield cost.append
    jax.monitoring.unregister_scalar_listener(compile_slowly)


def uncompiled_demo(context_length):
    """Its config is new to this process, so its programs are too."""
    model = gj.load("demo")
    return model.replace(config=dataclasses.replace(model.config, context_length=context_length))


def test_short_waits_add_up_until_a_pause(clock, capsys):
    notice = Notice("Working\x1b...")

    def said_after(*seconds, pause):
        for each in seconds:
            with notice:
                clock.sleep(each)
            clock.sleep(pause)
        return capsys.readouterr().err

    assert said_after(1.5, 1.5, pause=3) == ""
    assert said_after(0.9, 0.9, pause=0.1) == ""
    assert said_after(0.9, 5, pause=0.1) == "Working\\u001b...\n"
    clock.sleep(3)
    assert said_after(5, pause=0) == "Working\\u001b...\n"


def test_a_call_that_compiles_several_quick_programs_says_so_once(each_program_takes, capsys):
    model = uncompiled_demo(4001)
    each_program_takes(0.9)
    for expected in ("Compiling...\n", ""):
        model.generate("one two", max_new_tokens=2)
        assert capsys.readouterr().err == expected


def test_the_users_own_programs_get_no_notice(each_program_takes, capsys):
    model = gj.load("demo")
    each_program_takes(60)
    assert jax.jit(lambda x: x + 1)(1) == 2
    jax.jit(lambda ids: gj.forward(model.config, model.params, ids)[0]).lower(np.ones((1, 2), int))
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(("seconds", "said"), [(1.9, ""), (2.1, "Loading demo...\n")])
def test_only_slow_loading_is_announced_in_python_and_by_the_command(
    clock, monkeypatch, capsys, seconds, said
):
    place = load.place
    monkeypatch.setattr(load, "place", lambda *a, **k: clock.sleep(seconds) or place(*a, **k))
    gj.load("demo")
    assert capsys.readouterr() == ("", said)
    assert main(["generate", "one two", "--model", "demo", "--max-new-tokens", "1"]) == 0
    out, err = capsys.readouterr()
    assert (out, err.partition("The reply was cut")[0]) == (" three\n", said)
