import re
import shlex
from pathlib import Path

import pytest

from gemma_jax.cli.main import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(<!-- not run -->\n)?```(python|sh)\n(.*?)```", re.DOTALL)


def examples(page):
    blocks = BLOCK.findall(page.read_text(encoding="utf-8"))
    return [(language, code) for skipped, language, code in blocks if not skipped]


def plain_commands(code):
    """Lines that run gemma-jax alone, on no model or file but the demo and the presets."""
    for line in code.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        plain = not re.search(r"[|<>$]|--(model|prompts|preset|compare)|\.txt", line)
        if plain and words[:2] in (["gemma-jax", verb] for verb in ("generate", "info", "plan")):
            yield words[1:]


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda p: p.name)
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for language, code in examples(page):
        if language == "python":
            exec(compile(code, str(page), "exec"), namespace)
        else:
            for argv in plain_commands(code):
                assert not main(argv), argv


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
