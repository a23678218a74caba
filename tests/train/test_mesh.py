import shutil

import pytest

import gemma_jax as gj

ROWS = [{"prompt": "one" * n, "completion": " two three" * (7 - n)} for n in range(1, 7)]
# Three rows don't divide among two devices.
SETTINGS = {"steps": 5, "batch_size": 3, "accumulate": 2, "learning_rate": 1e-3}


@pytest.mark.parametrize(
    "options", [{"modules": "k_proj,down_proj", "dropout": 0.2}, {"full": True}]
)
def test_a_run_begun_on_one_device_goes_on_the_same_on_a_mesh(
    shallow, shallow_folder, tmp_path, options
):
    options, runs = SETTINGS | options | {"output": tmp_path / "copy", "save_every": 2}, []

    def keep_a_copy_from_before_the_second_checkpoint(so_far):
        runs.append(so_far)
        shutil.copytree(tmp_path / "first", options["output"])
        raise SystemExit

    first = {"callback": keep_a_copy_from_before_the_second_checkpoint, "eval_every": 4}
    with pytest.raises(SystemExit):
        gj.finetune(shallow, ROWS, **options | first | {"output": tmp_path / "first"})
    model = gj.load(shallow_folder, mesh="data=2,model=2")
    result = gj.finetune(model, ROWS, **options)
    assert result.losses[:4] == pytest.approx(runs[-1].losses, rel=1e-4)
    assert result.model.params.layers[0].mlp.up.sharding == model.params.layers[0].mlp.up.sharding
