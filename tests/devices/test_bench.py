import json

import pytest

import gemma_jax as gj
from gemma_jax.cli.main import main
from gemma_jax.devices import bench

FLAGS = ["bench", "--prompt-tokens", "40", "--new-tokens", "8", "--repeats", "1"]


@pytest.fixture
def clock(monkeypatch):
    """Generation really runs, but is said to take 1 ms a prompt token and `step` a new one."""
    step = [0.01]

    def seconds(generate, prompts, **options):
        written = len(generate(prompts, **options)[0].tokens)
        return len(prompts[0]) * 1e-3 + (written - 1) * step[0]

    monkeypatch.setattr(bench, "seconds", seconds)
    monkeypatch.setattr(bench, "memory_bandwidth", lambda: (1e9, "measured"))
    return step


def test_bench_reports_speeds_and_flags_a_regression_of_5_percent(clock, capsys, tmp_path):
    assert not main([*FLAGS, "--json"])
    saved = tmp_path / "saved.json"
    saved.write_text(capsys.readouterr().out, encoding="utf-16")  # As PowerShell's > saves it.
    result = json.loads(saved.read_bytes())
    assert result["decode_tokens_per_second"] == pytest.approx(100)
    assert result["prefill_tokens_per_second"] == pytest.approx(1000)
    assert result["bandwidth_share"] == pytest.approx(100 * 4 * 217_920 / 1e9)
    for clock[0], regression in ((0.0104, False), (0.0106, True)):
        assert main([*FLAGS, "--compare", str(saved)]) == regression
        assert ("REGRESSION" in capsys.readouterr().out) == regression
    assert main([*FLAGS, "--batch", "2", "--compare", str(saved)])
    assert "another batch" in capsys.readouterr().err


def test_a_preset_runs_on_random_weights(clock, capsys, monkeypatch):
    small = gj.load("demo").config
    monkeypatch.setattr(gj.ModelConfig, "preset", lambda name: small)
    assert not main([*FLAGS, "--preset", "gemma2-9b", "--dtype", "float32"])
    assert "gemma2-9b: 217,920 in float32" in capsys.readouterr().out
    assert main([*FLAGS, "--preset", "gemma2-9b", "--model", "demo"])
