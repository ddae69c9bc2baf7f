"""The manual's programs print what their pages show, and its links lead somewhere."""

import os
import re
import shutil
import subprocess
import sys
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from tests.harness.environment import borrowing_environment
from tests.harness.needs import need_program
from tests.harness.programs import ROOT, run, torchrun

README = ROOT / "README.md"
GUIDES = sorted(ROOT.glob("docs/guides/*.md"))
PAGES = [README, *sorted(ROOT.glob("docs/**/*.md"))]


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def programs():
    """Each Python block, with the text block that follows it, which is its output."""
    for page in (README, *GUIDES):
        blocks = tokens(page)
        for block, after in zip(blocks, [*blocks[1:], None], strict=True):
            if block.info == "python":
                shown = after.content if after and after.info == "text" else None
                marks = [] if page == README else [pytest.mark.integration]
                name = f"{page.name}:{block.map[0] + 1}"
                yield pytest.param(block.content, shown, id=name, marks=marks)


def anchors(page):
    """As GitHub makes them from headings."""
    blocks = tokens(page)
    titles = (blocks[i + 1].content for i, b in enumerate(blocks) if b.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def broken_links(page):
    broken = []
    for token in (child for block in tokens(page) for child in block.children or ()):
        link = token.attrGet("href") or token.attrGet("src")
        if link and not (parts := urlsplit(link)).scheme:
            target = page.parent / unquote(parts.path) if parts.path else page
            has_anchor = parts.fragment and target.suffix == ".md"
            if not target.exists() or (has_anchor and parts.fragment not in anchors(target)):
                broken.append(link)
    return broken


@pytest.mark.parametrize(("program", "shown"), list(programs()))
def test_a_program_prints_what_its_page_shows_and_leaves_nothing(
    module_daemon, tmp_path, program, shown
):
    script = tmp_path / "program.py"
    script.write_text(program)
    env = {**os.environ, "SHMD_ADDRESS": module_daemon.address}
    assert run([sys.executable, script], env, cwd=tmp_path) == shown
    module_daemon.wait_until_empty()


@pytest.mark.integration
@pytest.mark.parametrize("name", ["coordination", "dataloader", "distributed", "spawn"])
def test_the_program_that_opens_a_reference_page_runs(module_daemon, tmp_path, name):
    opening = next(block for block in tokens(ROOT / f"docs/{name}.md") if block.info == "python")
    (script := tmp_path / "program.py").write_text(opening.content)
    command = torchrun(script) if name == "distributed" else [sys.executable, script]
    assert run(command, {**os.environ, "SHMD_ADDRESS": module_daemon.address}, cwd=tmp_path)
    module_daemon.wait_until_empty()


@pytest.mark.integration
@pytest.mark.timeout(600)
def test_the_readmes_commands_work_in_a_fresh_checkout(tmp_path, no_daemon):
    need_program("make")
    (commands,) = [block.content for block in tokens(README) if block.info == "sh"]
    checkout, own = tmp_path / "checkout", tmp_path / "own"
    shutil.copytree(ROOT, checkout, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.so"))
    (checkout / "requirements-dev.txt").write_text("")
    borrowing_environment(checkout / ".venv")
    packages = borrowing_environment(own)
    env = {name: value for name, value in no_daemon.env.items() if not name.startswith("MAKE")}
    # `make test` gets one file, or it would come back here. pip takes the last setting as inverted.
    env |= {"ARGS": "tests/system", "PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}
    script = f'pip() {{ {own}/bin/python -m pip "$@"; }}\n{commands}'
    options = {"env": env, "cwd": checkout, "capture_output": True, "text": True, "timeout": 550}
    done = subprocess.run(["bash", "-ec", script], **options)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"examples/demo.py\n.* passed", done.stdout, re.DOTALL)
    assert list(packages.glob("shmd_client/native/*.so"))


def test_there_is_no_other_kind_of_block():
    for page in (README, *GUIDES):
        kinds = {block.info for block in tokens(page) if block.type in ("fence", "code_block")}
        assert kinds <= {"python", "text", *(["sh"] if page == README else [])}, page


def test_every_guide_is_listed_and_has_a_program():
    index = ROOT / "docs/guides/README.md"
    guides = {page.name for page in GUIDES} - {index.name}
    assert guides == set(re.findall(r"\]\((\w+\.md)\)", index.read_text()))
    assert guides | {README.name} == {program.id.split(":")[0] for program in programs()}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_resolves(page):
    assert broken_links(page) == []


def test_a_missing_file_image_or_heading_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `b`, c\n\n[1](#a-b-c) [2](page.md#d) ![3](e.svg) `[4](f)` [5](https://example.org)\n\n"
        "| g |\n|---|\n| [6](h.md) |\n"
    )
    assert broken_links(page) == ["page.md#d", "e.svg", "h.md"]
