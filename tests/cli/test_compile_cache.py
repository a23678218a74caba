import os
import shutil
import warnings
import zlib
from types import SimpleNamespace

import jax
import pytest

from gemma_jax.cli import compile_cache


@pytest.mark.parametrize(
    ("joined", "platform", "kept"),
    [(True, "gpu", False), (True, "cpu", False), (True, "tpu", True), (False, "gpu", True)],
)
def test_joined_processes_keep_programs_only_on_tpus(monkeypatch, joined, platform, kept):
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: joined)
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    with compile_cache.enabled():
        assert jax.config.jax_compilation_cache_dir == (compile_cache.folder() if kept else None)


@pytest.fixture
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("GEMMA_JAX_CACHE", str(tmp_path))
    return tmp_path


def add_entries(folder, count, size):
    """Sparse files, the oldest first."""
    for number in range(count):
        with (folder / f"jit_old-{number}-cache").open("wb") as file:
            file.truncate(size)
        os.utime(file.name, (number, number))


def names(folder):
    return sorted(entry.name for entry in folder.iterdir())


def test_the_least_recently_used_programs_go_and_other_files_stay(folder):
    add_entries(folder, 5, compile_cache.MAX_BYTES // 2)
    (folder / "notes.txt").write_text("mine")
    with compile_cache.enabled():
        assert names(folder) == ["jit_old-3-cache", "jit_old-4-cache", "notes.txt"]


def test_programs_give_way_on_a_full_disk(folder, monkeypatch):
    add_entries(folder, 2, 1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
    with compile_cache.enabled():
        assert names(folder) == []


def test_the_cache_that_a_user_gave_to_jax_is_left_alone(folder, monkeypatch):
    add_entries(folder, 3, compile_cache.MAX_BYTES)
    monkeypatch.delenv("GEMMA_JAX_CACHE")
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(folder))
    with compile_cache.enabled():
        assert len(names(folder)) == 3


def test_a_program_that_was_cut_short_is_replaced_without_a_word(folder):
    def run():
        with warnings.catch_warnings():
            shown = []
            warnings.simplefilter("always")
            warnings.showwarning = lambda message, *_, **__: shown.append(message)
            with compile_cache.enabled():
                assert int(jax.jit(lambda x: x + 1)(1)) == 2
            return shown

    run()
    (entry,) = folder.iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(whole[: len(whole) // 2])
    assert run() == []
    assert zlib.decompress(entry.read_bytes())
