"""`help()` is a manual too: all that is public has a docstring, and the examples in them run.

An example has `gj`, `jax`, `jnp`, `np` and the demo as `model`, and runs in an empty folder.
"""

import ast
import dataclasses
import doctest
import inspect
import re
import textwrap
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gemma_jax as gj
from gemma_jax.api.options import GenerationOptions

PAGES = Path(__file__).parent.parent.glob("docs/*.md")
FOR_DEVELOPERS = ("architecture.md", "contributing.md")
MANUAL = "".join(page.read_text("utf-8") for page in PAGES if page.name not in FOR_DEVELOPERS)
ALL_METHODS_PUBLIC = ("Model", "Chat", "ReplyStream")
PRIVATE_LAYOUT = ("Params", "Cache")


def exported():
    """The top-level names, and the methods of the classes among them."""
    names = {name: getattr(gj, name) for name in gj.__all__}
    for owner, value in list(names.items()):
        for name, method in inspect.getmembers(value, inspect.isroutine):
            is_ours = (getattr(method, "__module__", None) or "").startswith("gemma_jax")
            if inspect.isclass(value) and is_ours and not name.startswith("_"):
                names[f"{owner}.{name}"] = method
    return names


def is_public(name):
    """Other classes also have methods for the rest of the package, which the manual never calls."""
    owner, _, method = name.rpartition(".")
    if not owner or owner in ALL_METHODS_PUBLIC:
        return True
    instance = "run" if owner == "Finetuned" else owner
    return f"{instance}.{method}(".lower() in MANUAL.lower()


EXPORTED = exported()
PUBLIC = [name for name in EXPORTED if is_public(name)]


def docstring(name):
    return inspect.cleandoc(EXPORTED[name].__doc__ or "")


def arguments(function):
    parameters = inspect.signature(function).parameters
    return [name for name in parameters if name != "self" and not name.startswith("_")]


def annotations(value):
    """As the source has them, for a function or for a class's fields and constructor."""
    (node,) = ast.parse(textwrap.dedent(inspect.getsource(value))).body
    for part in node.body if isinstance(node, ast.ClassDef) else [node]:
        if isinstance(part, ast.AnnAssign):
            yield ast.unparse(part.annotation)
        elif isinstance(part, ast.FunctionDef) and (part is node or part.name == "__init__"):
            yield ast.unparse(part.args)
            yield ast.unparse(part.returns) if part.returns else ""


@pytest.fixture(scope="module")
def model():
    return gj.load("demo")


@pytest.mark.parametrize("name", [name for name in EXPORTED if ">>>" in docstring(name)])
def test_an_example_prints_what_it_shows(name, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"gj": gj, "jax": jax, "jnp": jnp, "np": np, "model": model}
    example = doctest.DocTestParser().get_doctest(docstring(name), scope, name, None, 0)
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    assert not runner.run(example, out=report.append).failed, "".join(report)


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_an_example_and_describes_its_arguments(name):
    value, text = EXPORTED[name], docstring(name)
    owner = name.rpartition(".")[0]
    assert text
    if owner and owner not in ALL_METHODS_PUBLIC:  # Its class's example may serve for it.
        assert "Example:" in text + docstring(owner)
    else:
        assert "Example:" in text
    assert "{options}" not in text
    if dataclasses.is_dataclass(value) and name not in PRIVATE_LAYOUT:
        assert "Attributes:" in text or "Args:" in text
    elif not inspect.isclass(value) and arguments(value):
        described = " ".join(re.findall(r"^ +([\w*, ]+):", text.partition("Args:")[2], re.M))
        assert set(arguments(value)) <= set(re.findall(r"\w+", described))


def test_no_public_signature_has_any():
    signatures = {name: " ".join(annotations(EXPORTED[name])) for name in PUBLIC}
    assert [name for name, text in signatures.items() if re.search(r"\bAny\b", text)] == []


@pytest.mark.parametrize("name", ["ModelConfig", "Completion", "Score", "Delta", "Inspection"])
def test_every_field_is_described(name):
    described = re.findall(r"^    (\w+):", docstring(name), re.M)
    assert described == [field.name for field in dataclasses.fields(EXPORTED[name])]


@pytest.mark.parametrize(
    ("name", "refused"),
    [
        ("Model.generate", ""),
        ("Model.check", ""),
        ("Engine.submit", ""),
        ("Chat.send", "num_return"),
        ("Model.stream", "num_return num_beams length_penalty top_logprobs"),
        ("Chat.stream", "num_return num_beams length_penalty top_logprobs"),
    ],
)
def test_completion_offers_the_options_that_a_method_takes(name, refused):
    assert GenerationOptions.specs().keys() - arguments(EXPORTED[name]) == set(refused.split())
