"""The manual is true: its examples run, its links lead somewhere, and it lists what is public.

A page's examples run in order, in one folder. One that can't run has `<!-- not run: why -->` on the
line before it, and then only its names and flags are checked.
"""

import dataclasses
import importlib.util
import inspect
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

import gemma_jax as gj
from gemma_jax.api.options import GenerationOptions
from gemma_jax.cli import command
from gemma_jax.cli.main import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(?:<!-- not run:?([^\n]*)-->\n)?^```(\w*)\n(.*?)^```", re.DOTALL | re.M)
SHOWN_ONLY = ("text", "json")
PUBLIC = {*gj.__all__, "__version__"}


class Example(NamedTuple):
    reason: str | None  # Why it can't run.
    language: str
    code: str


def text_of(page):
    if page.suffix == ".ipynb":
        cells = json.loads(page.read_text(encoding="utf-8"))["cells"]
        return "\n".join("".join(c["source"]) for c in cells if c["cell_type"] == "markdown")
    return page.read_text(encoding="utf-8")


def examples(page):
    blocks = [Example(*match.groups()) for match in BLOCK.finditer(text_of(page))]
    return [block for block in blocks if block.language not in SHOWN_ONLY]


def each_page(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def shell_lines(code):
    """Each line as words, without its comment."""
    lines = [shlex.split(line, comments=True) for line in code.replace("\\\n", " ").splitlines()]
    return [words for words in lines if words]


def run_line(words, monkeypatch):
    """Our command runs in this process, which has JAX loaded. `echo` and `printf` feed it."""
    writes_text = words[0] in ("echo", "printf")
    if writes_text and words[-2] == ">":
        Path(words[-1]).write_bytes(subprocess.check_output(words[:-2]))
    elif writes_text:
        pipe = words.index("|")
        with subprocess.Popen(words[:pipe], stdout=subprocess.PIPE, text=True) as writer:
            monkeypatch.setattr(sys, "stdin", writer.stdout)
            run_line(words[pipe + 1 :], monkeypatch)
    else:
        assert words[0] == "gemma-jax", f"Mark this with why it can't run: {shlex.join(words)}"
        assert main(words[1:]) == 0, shlex.join(words)


def our_arguments(words):
    """The arguments of each call of our command in a line, even one quoted for another shell."""
    for index, word in enumerate(words):
        starts_command = index == 0 or words[index - 1] in ("|", "&&") or "=" in words[index - 1]
        if starts_command and Path(word).name == "gemma-jax":
            rest = words[index + 1 :]
            ends = [place for place, word in enumerate(rest) if word in ("|", "&&", "&", ">", "<")]
            yield rest[: min(ends, default=None)]
        elif "gemma-jax " in word:
            yield from our_arguments(shlex.split(word))


@each_page([page for page in PAGES if any(e.reason is None for e in examples(page))])
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for reason, language, code in examples(page):
        if reason is not None:
            continue
        if language == "python":
            exec(compile(code, str(page), "exec"), namespace)
        else:
            for words in shell_lines(code):
                run_line(words, monkeypatch)


@each_page(PAGES)
def test_an_example_that_cannot_run_says_why_and_uses_real_names_and_flags(page):
    for reason, language, code in examples(page):
        assert language in ("python", "sh"), code
        assert reason is None or reason.strip(), f"Give the reason for not running: {code}"
        if language == "python":
            compile(code, str(page), "exec")
            assert set(re.findall(r"\bgj\.(\w+)", code)) <= PUBLIC
            continue
        for words in shell_lines(code):
            for arguments in our_arguments(words):
                command.parse(arguments)
        for module in re.findall(r"\bpython -m (\S+)", code):
            assert importlib.util.find_spec(module), module
        for script in re.findall(r"(?<!\S)(?:scripts|convert)/\S+", code):
            assert (ROOT / script).exists(), script


def test_a_command_is_found_after_a_pipe_under_a_path_and_inside_quotes():
    code = "echo a | gemma-jax chat > out\nssh '~/bin/gemma-jax plan \\\n x'\npip install gemma-jax"
    found = [arguments for words in shell_lines(code) for arguments in our_arguments(words)]
    assert found == [["chat"], ["plan", "x"]]


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", text_of(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page([*PAGES, *sorted(ROOT.glob("notebooks/*.ipynb"))])
def test_a_pages_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", BLOCK.sub("", text_of(page))):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


@pytest.mark.parametrize("name", ["architecture.md", "contributing.md"])
def test_the_files_that_a_developers_page_names_exist(name):
    paths = re.findall(r"`([\w/]+/(?:\w+\.py)?)`", text_of(ROOT / "docs" / name))
    assert paths
    folders = (ROOT, ROOT / "gemma_jax")
    assert [path for path in paths if not any((each / path).exists() for each in folders)] == []


def test_the_readme_links_every_page():
    readme = text_of(ROOT / "README.md")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_api_page_names_all_that_is_public_and_nothing_else():
    page = text_of(ROOT / "docs/api.md")
    assert set(re.findall(r"\bgj\.(\w+)", page)) == PUBLIC
    methods = {name for name, _ in inspect.getmembers(gj.Model, inspect.isfunction)}
    assert {name for name in methods if name[0] != "_"} <= set(re.findall(r"model\.(\w+)", page))

    fields = [field.name for field in dataclasses.fields(gj.Completion)]
    names = [*fields, *GenerationOptions.specs(), *inspect.signature(gj.load).parameters]
    assert [name for name in names if f"`{name}`" not in page] == []


def test_the_command_lines_page_lists_every_verb():
    verbs = re.findall(r"^\| \[?`([a-z]+)", text_of(ROOT / "docs/cli.md"), re.MULTILINE)
    assert sorted(verbs) == sorted(command.VERBS)
