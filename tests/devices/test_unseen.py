"""A folder stands for the machine's device files, and another for its installed packages."""

import json
import warnings
from importlib import metadata

import jax
import jax.extend.backend
import pytest

import gemma_jax as gj
from gemma_jax.cli.main import main
from gemma_jax.devices import diagnostics
from gemma_jax.devices.diagnostics import unseen_accelerator

GPU = {"dev/nvidia3": ""}
WSL = {"usr/lib/wsl/lib/nvidia-smi": ""}


def pci(vendor, device):
    folder = "sys/bus/pci/devices/0000:00:04.0"
    return {f"{folder}/vendor": f"{vendor}\n", f"{folder}/device": f"{device}\n"}


def package(name, version, *needs):
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {n}" for n in needs)]
    return {f"site/{name.replace('-', '_')}-{version}.dist-info/METADATA": "\n".join(lines)}


def libtpu(installed, pinned):
    pinning = package("jax", jax.__version__, f'libtpu=={pinned}; extra == "tpu"')
    return pinning | package("libtpu", installed)


def command(extra):
    return f'pip install "jax[{extra}]=={jax.__version__}"'


TPU = pci("0x1ae0", "0x0063")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Makes files, on a machine whose user has not chosen a platform."""
    jax.devices()  # JAX has settled on the CPU, whatever is chosen from here on.
    chosen = jax.config.jax_platforms
    jax.config.update("jax_platforms", None)
    monkeypatch.setattr(diagnostics, "ROOT", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def make(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.syspath_prepend(tmp_path / "site")

    yield make
    jax.config.update("jax_platforms", chosen)


@pytest.mark.parametrize(
    ("files", "cause", "extra"),
    [
        (GPU, "has an NVIDIA GPU", "cuda12"),
        (WSL, "has an NVIDIA GPU", "cuda12"),
        (GPU | package("jax-cuda13-plugin", metadata.version("jaxlib")), "of 580", "cuda13"),
        (GPU | package("jax-cuda12-plugin", "0.4.1"), "0.4.1 doesn't match jaxlib", "cuda12"),
        (TPU, "has a TPU", "tpu"),
        (TPU | libtpu("0.0.21.1", "0.0.23"), "0.0.21.1 is older than the 0.0.23", "tpu"),
        (TPU | libtpu("0.0.17", "0.0.35.*"), "0.0.17 is older than the 0.0.35", "tpu"),
    ],
)
def test_the_cause_is_named_with_the_command_that_mends_it(machine, files, cause, extra):
    machine(files)
    assert cause in unseen_accelerator()
    assert command(extra) in unseen_accelerator()


@pytest.mark.parametrize(
    "files",
    [
        {},
        {"dev/nvidiactl": ""},  # A driver with no card.
        pci("0x1ae0", "0x0042"),  # Google's network card.
        pci("0x8086", "0x0063"),
        libtpu("0.0.35.1", "0.0.35.*"),
        libtpu("0.0.100", "0.0.35.*"),
    ],
)
def test_a_machine_with_no_accelerator_is_told_nothing(machine, files):
    machine(files)
    assert unseen_accelerator() is None


@pytest.mark.parametrize(("files", "platform"), [(GPU, "cuda"), (TPU, "tpu")])
def test_an_accelerator_that_jax_sees_is_not_mentioned(machine, monkeypatch, files, platform):
    machine(files)
    monkeypatch.setattr(jax.extend.backend, "backends", lambda: {"cpu": None, platform: None})
    assert unseen_accelerator() is None


def test_a_user_who_chose_the_cpu_is_told_nothing(machine):
    machine(GPU | TPU | libtpu("0.0.17", "0.0.23"))
    jax.config.update("jax_platforms", "tpu,cpu")  # JAX sets this itself on a TPU VM.
    assert "libtpu 0.0.17" in unseen_accelerator()
    jax.config.update("jax_platforms", "cpu")
    assert unseen_accelerator() is None


@pytest.mark.parametrize("visible", ["", "-1"])
def test_a_user_who_hid_the_gpu_is_told_nothing(machine, monkeypatch, visible):
    machine(GPU)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert unseen_accelerator() is None


def test_load_warns_once_at_the_users_line(machine):
    machine(GPU)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        gj.load("demo")
    assert [(str(w.message), w.filename) for w in caught] == [(unseen_accelerator(), __file__)]


@pytest.mark.parametrize(
    ("command", "first_work"),
    [("bench --preset gemma3-270m", "bench.from_checkpoint"), ("verify demo", "verify.verify")],
)
def test_bench_and_verify_warn_before_they_start(machine, monkeypatch, capsys, command, first_work):
    def stop(*_, **__):
        raise gj.GemmaJaxError("Far enough.")

    machine(GPU)
    monkeypatch.setattr(f"gemma_jax.cli.{first_work}", stop)
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        assert main(command.split())
    assert "JAX sees only the CPU" in capsys.readouterr().err


def test_info_has_a_line_only_if_something_is_wrong(machine, capsys):
    assert main(["info", "demo"]) == 0
    assert "pip install" not in capsys.readouterr().out
    machine(TPU)
    assert main(["info", "demo"]) == 0
    assert command("tpu") in capsys.readouterr().out
    assert main(["info", "demo", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["warning"] == unseen_accelerator()


def test_info_gives_the_command_where_jax_cant_start(machine, monkeypatch, capsys):
    def refuse():
        raise RuntimeError("Unable to initialize backend 'tpu'")

    machine(TPU | libtpu("0.0.17", "0.0.23"))
    monkeypatch.setattr(jax, "devices", refuse)
    assert main(["info", "gemma2-2b"]) == 0
    shown = capsys.readouterr().out
    assert "Unable to initialize backend 'tpu'" in shown
    assert command("tpu") in shown
