"""A kill at any of a save's last renames loses no checkpoint.

A kill leaves the disk as it is at that moment, so each test copies the folder before every rename.
"""

import itertools
import json
import shutil
from pathlib import Path

import pytest

import gemma_jax as gj
from gemma_jax import convert
from gemma_jax.checkpoints.peft.merge import open_adapter
from gemma_jax.checkpoints.resolve import open_checkpoint
from gemma_jax.train.checkpoint import RunFolder
from tests import producers
from tests.checkpoints.test_save import contents


def kills_during(save, folder, monkeypatch):
    """Copies of `folder`, from just before and after each rename into it or out of it."""
    copies, rename = [], Path.rename

    def keep():
        copy = folder.parent / f"kill{len(copies)}" / folder.name
        copies.append(shutil.copytree(folder, copy))

    def watched(source, target):
        if folder not in (source.parent, Path(target).parent):
            return rename(source, target)
        if not copies:
            keep()
        renamed = rename(source, target)
        keep()
        return renamed

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", watched)
        save()
    assert len(copies) > 2
    return copies


@pytest.fixture
def out(tmp_path):
    return tmp_path.resolve() / "out"


@pytest.fixture
def half_moved(base, out, monkeypatch):
    convert("demo", out, format="hf")
    copies = kills_during(lambda: convert(base, out, format="hf", overwrite=True), out, monkeypatch)
    return copies[1]


@pytest.mark.parametrize(("old", "new"), [("hf", "hf"), ("hf", "orbax"), ("orbax", "hf")])
def test_loading_finishes_a_killed_overwrite(old, new, base, out, monkeypatch):
    convert("demo", out, format=old)
    (out / "notes.txt").write_text("mine")
    copies = kills_during(lambda: convert(base, out, format=new, overwrite=True), out, monkeypatch)
    for copy in copies:
        assert open_checkpoint(copy).config == open_checkpoint(base).config
        assert contents(copy) == contents(out)


def test_the_same_command_works_after_a_kill(half_moved, base, out):
    convert(base, half_moved, format="hf", overwrite=True)
    assert contents(half_moved) == contents(out)


def test_an_adapter_survives_a_killed_overwrite(reference, base, out, monkeypatch):
    producers.adapted(reference, out, target_modules=["up_proj"])
    producers.adapted(reference, out.parent / "new", target_modules=["q_proj"])
    model = gj.load(base).with_adapter(out.parent / "new")
    copies = kills_during(lambda: model.save(out, "peft", overwrite=True), out, monkeypatch)
    ways = [open_adapter, open_checkpoint, lambda path: model.save(path, "peft", overwrite=True)]
    for copy, use in zip(copies, itertools.cycle(ways)):
        use(copy)
        assert contents(copy) == contents(out)


def test_a_runs_result_survives_a_kill_while_it_replaces_another(base, out, monkeypatch):
    def publish(source, folder):
        run = RunFolder(folder)
        with run.claimed(overwrite=True):
            run.begin([])
            record = {"version": 1, "settings": {}, "losses": []}
            run.publish(lambda staged: convert(source, staged, format="hf"), record)

    publish("demo", out)
    for copy in kills_during(lambda: publish(base, out), out, monkeypatch):
        with RunFolder(copy).claimed(overwrite=True):
            assert contents(out).items() <= contents(copy).items()


def test_a_file_put_there_after_a_kill_is_never_replaced(half_moved):
    (half_moved / "model.safetensors").write_text("mine")
    before = contents(half_moved)
    with pytest.raises(gj.GemmaJaxError, match=r"was killed.*\.out\.partial"):
        gj.load(half_moved)
    assert contents(half_moved).items() >= {
        (path, data) for path, data in before.items() if path.name != "lock"
    }


def test_a_journal_moves_nothing_outside_its_folder(half_moved):
    outside = half_moved.parent / "notes.txt"
    outside.write_text("mine")
    journal = {"old": {"../notes.txt": outside.stat().st_mtime_ns}, "new": []}
    (half_moved / ".out.partial" / "journal.json").write_text(json.dumps(journal))
    with pytest.raises(gj.GemmaJaxError, match="was killed"):
        gj.load(half_moved)
    assert outside.read_text() == "mine"


def test_an_interrupt_just_after_any_rename_leaves_the_old_checkpoint(base, out, monkeypatch):
    convert("demo", out, format="hf")
    before, rename, renames_left = contents(out), Path.rename, 0

    def interrupted(source, target):
        nonlocal renames_left
        rename(source, target)
        renames_left -= 1
        if renames_left == 0:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", interrupted)
    for count in range(1, len(before) + 5):
        renames_left = count
        with pytest.raises(KeyboardInterrupt):
            convert(base, out, format="hf", overwrite=True)
        assert contents(out) == before
