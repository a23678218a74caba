"""Finds why JAX can't use an accelerator or its kernels, and the command that fixes it."""

import importlib
import os
from importlib import metadata
from pathlib import Path

import jax
from packaging.version import Version

from gemma_jax.errors import warn

ROOT = Path("/")
_GOOGLE = "0x1ae0"  # The PCI vendor. It also makes disks and network cards, so the ids matter.
_TPUS = {"0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076", "0x007c", "0x0083"}
_OLDEST_DRIVER = {"cuda12": 525, "cuda13": 580}
_WITH_TRITON = ">=0.11.2,<0.12.2"  # Versions of JAX. 0.11.0 and 0.11.1 know only some cards.


def unseen_accelerator() -> str | None:
    """What keeps JAX from an accelerator, with the command that fixes it. None if nothing does."""
    first_platform = (jax.config.values["jax_platforms"] or "").split(",")[0]
    if first_platform == "cpu":  # The user chose it.
        return None
    # Versions come first: with a wrong one, JAX may raise as it looks for devices.
    return _old_libtpu() or _wrong_plugin() or _unused_tpu() or _unused_gpu()


def warn_if_unseen() -> None:
    if problem := unseen_accelerator():
        warn(problem)


def missing_triton() -> str | None:
    """Why this JAX can't compile the kernels for any GPU, if it can't. It needs no device."""
    try:
        importlib.import_module("jax.experimental.pallas.triton")
    except ImportError:
        cause = f"JAX {jax.__version__} has no Pallas Triton back end, which the GPU's kernels use."
        return f"{cause} {_install(_cuda(), _WITH_TRITON)}"
    return None


def unknown_card() -> str | None:
    """From JAX 0.11, the Triton back end goes by the name of the default device."""
    triton = importlib.import_module("jax.experimental.pallas.triton")
    if not hasattr(triton, "get_gpu_info"):
        return None
    try:
        triton.get_gpu_info()
    except ValueError as error:
        versions = _WITH_TRITON if Version(jax.__version__) < Version("0.11.2") else "<0.11"
        cause = f"The Triton back end of JAX {jax.__version__} doesn't know this card ({error})."
        return f"{cause} {_install(_cuda(), versions)}"
    return None


def _old_libtpu() -> str | None:
    installed = _version("libtpu")
    if installed is None:
        return None
    from packaging.requirements import Requirement

    needs = map(Requirement, metadata.requires("jax") or ())
    pins = [pin for need in needs if need.name == "libtpu" for pin in need.specifier]
    for pin in pins:
        wanted = pin.version.removesuffix(".*")
        if Version(installed) < Version(wanted):
            return (
                f"libtpu {installed} is older than the {wanted} that JAX {jax.__version__} needs, "
                f"so a TPU or its kernels may not work. {_install('tpu')}"
            )
    return None


def _wrong_plugin() -> str | None:
    jaxlib = _version("jaxlib")
    for cuda, version in _plugins().items():
        if jaxlib and version != jaxlib:
            return (
                f"jax-{cuda}-plugin {version} doesn't match jaxlib {jaxlib}, so JAX can't use a "
                f"GPU properly. {_install(cuda)}"
            )
    return None


def _unused_tpu() -> str | None:
    if not _has_tpu() or _jax_has_an_accelerator():
        return None
    return f"This machine has a TPU, but JAX sees only the CPU. {_install('tpu')}"


def _unused_gpu() -> str | None:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden or not _has_nvidia_gpu() or _jax_has_an_accelerator():
        return None
    cuda = _cuda()
    return (
        f"This machine has an NVIDIA GPU, but JAX sees only the CPU. {_install(cuda)} "
        f"`nvidia-smi` must show a driver of {_OLDEST_DRIVER[cuda]} or later."
    )


def _cuda() -> str:
    return next(iter(_plugins()), "cuda12")  # CUDA 12 runs on the most drivers and cards.


def _install(extra: str, versions: str | None = None) -> str:
    versions = versions or f"=={jax.__version__}"
    command = f'pip install "jax[{extra}]{versions}"'
    return f"Run `{command}` in this environment, and start Python again."


def _has_tpu() -> bool:
    return any(
        (device / "vendor").read_text().strip() == _GOOGLE
        and (device / "device").read_text().strip() in _TPUS
        for device in (vendor.parent for vendor in ROOT.glob("sys/bus/pci/devices/*/vendor"))
    )


def _has_nvidia_gpu() -> bool:
    in_wsl = (ROOT / "usr/lib/wsl/lib/nvidia-smi").exists()  # WSL has no file for each card.
    return in_wsl or any(ROOT.glob("dev/nvidia[0-9]*"))


def _jax_has_an_accelerator() -> bool:
    from jax.extend.backend import backends

    return any(platform != "cpu" for platform in backends())


def _plugins() -> dict[str, str]:
    """The version of each CUDA plugin that is installed, by JAX's name for its extra."""
    versions = {cuda: _version(f"jax-{cuda}-plugin") for cuda in _OLDEST_DRIVER}
    return {cuda: version for cuda, version in versions.items() if version}


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
