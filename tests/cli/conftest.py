import contextlib
import os
import select
import subprocess
import sys
from types import SimpleNamespace

import pytest
import transformers

import gemma_jax as gj
from gemma_jax import progress
from gemma_jax.cli.main import main


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs a command line in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(progress, "NOTICE_SECONDS", 3600)  # A busy machine says no more.

    def run(*argv, stdin=b""):
        (tmp_path / "stdin").write_bytes(stdin)
        with (tmp_path / "stdin").open() as file:
            monkeypatch.setattr(sys, "stdin", file)
            try:
                status = main([str(arg) for arg in argv])
            except SystemExit as ended:
                status = ended.code
        return SimpleNamespace(status=status, **capsys.readouterr()._asdict())

    return run


@pytest.fixture
def spawn(monkeypatch, tmp_path):
    """Starts a command line in a process of its own, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    with contextlib.ExitStack() as stack:

        def start(*argv, **options):
            command = [sys.executable, "-m", "gemma_jax", *map(str, argv)]
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            process = subprocess.Popen(command, **pipes | options)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


@pytest.fixture
def terminal():
    """A pseudo-terminal: `device` is for the program, `type` and `until` for its user."""
    ours, device = os.openpty()

    def until(text):
        seen = b""
        while text.encode() not in seen:
            assert select.select([ours], [], [], 120)[0], f"No {text!r} after {seen!r}"
            seen += os.read(ours, 1)
        return seen.decode()

    yield SimpleNamespace(device=device, until=until, type=lambda s: os.write(ours, s.encode()))
    os.close(ours)
    os.close(device)


@pytest.fixture(scope="session")
def demo_folder():
    return f"{gj.__path__[0]}/demo"


@pytest.fixture(scope="session")
def reference_tokenizer(demo_folder):
    return transformers.AutoTokenizer.from_pretrained(demo_folder)
