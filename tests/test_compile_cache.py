import errno
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest

import gemma_jax as gj
from gemma_jax.devices import compile_cache

pytestmark = pytest.mark.filterwarnings("error")

FOLDER, THRESHOLD = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    """A process that has no cache yet, and the folder that it would use."""
    gj.load("demo")  # So that later loads compile nothing.
    compile_cache._restore()
    before = {name: jax.config.values[name] for name in (FOLDER, THRESHOLD)}
    jax.config.update(FOLDER, None)
    jax.config.update(THRESHOLD, 1.0)
    monkeypatch.delenv("GEMMA_JAX_CACHE", raising=False)
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "gemma-jax").mkdir()
    yield tmp_path / "gemma-jax"
    compile_cache._restore()
    for name, value in before.items():
        jax.config.update(name, value)


def is_read_from_disk():
    """Run a program that is new to JAX's memory."""
    events = []

    def listen(event, **details):
        events.append(event)

    jax.monitoring.register_event_listener(listen)
    assert int(jax.jit(lambda x: x + 1)(1)) == 2
    jax.monitoring.unregister_event_listener(listen)
    return "/jax/compilation_cache/cache_hits" in events


def add_entries(folder, count, size):
    """Sparse files, the oldest first."""
    for number in range(count):
        with (folder / f"jit_old-{number}-cache").open("wb") as file:
            file.truncate(size)
        os.utime(file.name, (number, number))


def names(folder):
    return sorted(entry.name for entry in folder.iterdir())


def test_load_turns_the_cache_on(folder):
    assert [is_read_from_disk(), is_read_from_disk()] == [False, False]
    gj.load("demo")
    assert [is_read_from_disk(), is_read_from_disk()] == [False, True]
    assert len(names(folder)) == 1


def test_an_empty_variable_turns_it_off(folder, monkeypatch):
    monkeypatch.setenv("GEMMA_JAX_CACHE", "")
    gj.load("demo")
    assert [is_read_from_disk(), is_read_from_disk(), names(folder)] == [False, False, []]


@pytest.mark.parametrize("how", ["variable", "config", "config after load"])
def test_a_users_own_cache_keeps_its_folder_its_settings_and_its_size(
    folder, monkeypatch, tmp_path, how
):
    (theirs := tmp_path / "theirs").mkdir()
    add_entries(theirs, 3, compile_cache.MAX_BYTES)
    if how == "variable":
        monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(theirs))
    if how == "config after load":
        gj.load("demo")
    jax.config.update(FOLDER, str(theirs))  # As importing JAX does with the variable.
    gj.load("demo")
    jax.jit(lambda x: x).trace(1)
    assert jax.config.values[THRESHOLD] == 1.0
    jax.config.update(THRESHOLD, 0)
    is_read_from_disk()
    assert (names(folder), len(names(theirs))) == ([], 4)


def test_the_command_fills_jaxs_own_cache_and_deletes_nothing_there(folder, monkeypatch):
    add_entries(folder, 3, compile_cache.MAX_BYTES)
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(folder))
    with compile_cache.for_command():
        gj.load("demo")
        is_read_from_disk()
    assert len(names(folder)) == 4


@pytest.mark.parametrize(
    ("joined", "platform", "kept"),
    [(True, "gpu", False), (True, "cpu", False), (True, "tpu", True), (False, "gpu", True)],
)
def test_joined_processes_keep_programs_only_on_tpus(folder, monkeypatch, joined, platform, kept):
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: joined)
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    compile_cache.enable()
    assert jax.config.values[FOLDER] == (str(folder) if kept else None)


def test_the_least_recently_used_programs_go_and_other_files_stay(folder):
    add_entries(folder, 5, compile_cache.MAX_BYTES // 2)
    (folder / "notes.txt").write_text("mine")
    gj.load("demo")
    assert names(folder) == ["jit_old-3-cache", "jit_old-4-cache", "notes.txt"]
    is_read_from_disk()  # The bound holds while a process writes, too.
    assert names(folder)[1:] == ["jit_old-4-cache", "notes.txt"]


def test_programs_give_way_on_a_disk_that_is_nearly_full(folder, monkeypatch):
    add_entries(folder, 2, 1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
    gj.load("demo")
    assert (is_read_from_disk(), names(folder)) == (False, [])


def test_a_write_that_fails_is_never_seen_and_leaves_nothing(folder, monkeypatch):
    write, seen_meanwhile = Path.write_bytes, []

    def fill_the_disk(path, data):
        write(path, data[:10])
        seen_meanwhile.extend(folder.glob("jit*"))
        raise OSError(errno.ENOSPC, "No space left on device")

    gj.load("demo")
    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    assert (is_read_from_disk(), names(folder), seen_meanwhile) == (False, [], [])


@pytest.mark.parametrize("kept_share", [0, 0.5])
def test_a_program_that_was_cut_short_is_replaced_without_a_word(folder, kept_share):
    gj.load("demo")
    is_read_from_disk()
    (entry,) = folder.iterdir()
    os.truncate(entry, int(entry.stat().st_size * kept_share))
    assert [is_read_from_disk(), is_read_from_disk()] == [False, True]


def test_the_folder_can_be_deleted_while_it_is_in_use(folder):
    gj.load("demo")
    shutil.rmtree(folder)
    assert [is_read_from_disk(), is_read_from_disk()] == [False, True]


def test_only_an_unusable_folder_that_the_user_named_gets_a_warning(folder, monkeypatch):
    folder.rmdir()
    folder.write_text("A file is in its place.")
    gj.load("demo")
    monkeypatch.setenv("GEMMA_JAX_CACHE", str(folder / "inside"))
    with pytest.warns(gj.GemmaJaxWarning, match="can't be kept"):
        gj.load("demo")
    assert not is_read_from_disk()
