import threading

import pytest

import gemma_jax as gj
from gemma_jax import convert
from gemma_jax.checkpoints import save
from gemma_jax.checkpoints.resolve import open_checkpoint
from tests.checkpoints.test_save import contents


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.parametrize("format", ["orbax", "hf"])
@pytest.mark.parametrize(
    ("there", "mine"),
    [
        (None, {"params/sweep.yaml": "lr: 1", "config.json": '{"lr": 1}'}),
        (None, {"config.json": '{"model_type": "gemma2"}'}),
        (None, {"config.json": "not JSON", "model.safetensors": "mine"}),
        (None, {"tokenizer.json": "{}", "adapter_config.json": "{}"}),
        ("orbax", {"config.json": '{"lr": 1}'}),
        ("orbax", {"params/sweep.yaml": "lr: 1"}),
        ("hf", {"params/sweep.yaml": "lr: 1"}),
        ("hf", {"model-00001-of-00002.safetensors": "another model's"}),
    ],
)
def test_overwrite_never_takes_a_file_that_is_no_part_of_a_checkpoint(
    there, mine, format, base, tmp_path
):
    if there:
        convert(base, tmp_path, format=there)
    write(tmp_path, mine)
    before = contents(tmp_path)
    with pytest.raises(gj.GemmaJaxError, match="Only a checkpoint is ever replaced"):
        convert("demo", tmp_path, format=format, overwrite=True)
    assert contents(tmp_path) == before


def meanwhile(monkeypatch, action):
    """Have `action` run once, in the middle of the next conversion."""
    convert_rows, once = save.convert_rows, threading.Lock()

    def interrupted(*arguments):
        if once.acquire(blocking=False):
            action()
        return convert_rows(*arguments)

    monkeypatch.setattr(save, "convert_rows", interrupted)


@pytest.mark.parametrize("name", ["new", "."])
def test_a_second_conversion_into_one_place_is_refused(name, base, tmp_path, monkeypatch):
    def second():
        with pytest.raises(gj.GemmaJaxError, match="Another run is writing"):
            convert("demo", tmp_path / name, overwrite=True)

    meanwhile(monkeypatch, second)
    convert(base, tmp_path / name, overwrite=True)
    assert open_checkpoint(tmp_path / name).config == open_checkpoint(base).config
    assert not list(tmp_path.rglob("*.partial"))


def test_a_file_that_appears_during_a_conversion_is_kept(base, tmp_path, monkeypatch):
    meanwhile(monkeypatch, lambda: write(tmp_path, {"config.json": "mine"}))
    with pytest.raises(gj.GemmaJaxError, match=r"holds config\.json"):
        convert(base, tmp_path, format="hf", overwrite=True)
    assert list(contents(tmp_path).values()) == [b"mine"]
