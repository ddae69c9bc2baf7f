"""The manual is short and complete, its programs print what it shows, and its links resolve."""

import inspect
import os
import re
import shutil
import subprocess
import sys
from itertools import pairwise
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

import shmd
from tests.harness.environment import borrowing_environment
from tests.harness.needs import need_program
from tests.harness.programs import ROOT, run, torchrun

README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/**/*.md"))]
FOR_CONTRIBUTORS = [ROOT / "docs/architecture.md", *ROOT.glob("docs/contributing/*.md")]
FOR_USERS = [page for page in PAGES if page not in FOR_CONTRIBUTORS]
GPU_PAGE = ROOT / "docs/gpu.md"


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def programs(*pages):
    """Each Python block that a text block follows, with that text, which is its output."""
    for page in pages:
        for block, after in pairwise(tokens(page)):
            if (block.info, after.info) == ("python", "text"):
                marks = [] if page in (README, GPU_PAGE) else [pytest.mark.integration]
                name = f"{page.name}:{block.map[0] + 1}"
                yield pytest.param(block.content, after.content, id=name, marks=marks)


def output_of(program, env, folder):
    script = folder / "program.py"
    script.write_text(program)
    command = torchrun(script) if "init_process_group" in program else [sys.executable, script]
    return run(command, env, cwd=folder)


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


@pytest.mark.parametrize(
    ("program", "shown"), list(programs(*(page for page in FOR_USERS if page != GPU_PAGE)))
)
def test_a_program_prints_what_its_page_shows_and_leaves_nothing(
    module_daemon, tmp_path, program, shown
):
    env = {**os.environ, "SHMD_ADDRESS": module_daemon.address}
    assert output_of(program, env, tmp_path) == shown
    module_daemon.wait_until_empty()


@pytest.mark.cuda
@pytest.mark.parametrize(("program", "shown"), list(programs(GPU_PAGE)))
def test_a_gpu_program_prints_what_its_page_shows(gpus, tmp_path, program, shown):
    assert output_of(program, gpus.program_env, tmp_path) == shown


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


@pytest.mark.parametrize(
    "feature",
    [
        "api",
        "cache",
        "checkpoints",
        "coordination",
        "dataloader",
        "distributed",
        "gpu",
        "sharing",
        "spawn",
        "weights",
    ],
)
def test_a_features_page_leads_with_a_program_and_its_output(feature):
    blocks = [block for block in tokens(ROOT / f"docs/{feature}.md") if block.type == "fence"]
    assert [block.info for block in blocks[:2]] == ["python", "text"]


def test_the_pages_for_users_have_at_most_18000_words():
    words = {str(page.relative_to(ROOT)): len(page.read_text().split()) for page in FOR_USERS}
    assert sum(words.values()) <= 18_000, words


def test_the_readme_lists_every_page_for_its_readers():
    tables = README.read_text().partition("| For users |")[2].split("| For contributors |")
    for table, pages in zip(tables, (FOR_USERS, FOR_CONTRIBUTORS), strict=True):
        listed = {ROOT / path for path in re.findall(r"\]\((docs/\S+?\.md)\)", table)}
        assert listed == set(pages) - {README}


def public_things():
    """Each name of `shmd`, and its classes' public methods and properties, unless torch's."""
    for name in shmd.__all__:
        yield name, (thing := getattr(shmd, name))
        for owner in thing.__mro__ if inspect.isclass(thing) else ():
            if owner.__module__.startswith("shmd"):
                for attribute in vars(owner):
                    member = getattr(thing, attribute, None)
                    is_code = inspect.isroutine(member) or isinstance(member, property)
                    if is_code and not attribute.startswith("_"):
                        yield f"{name}.{attribute}", member


def test_every_public_name_has_a_docstring_of_its_own():
    # A dataclass with no docstring is given its signature as one.
    lacking = {
        name
        for name, thing in public_things()
        if not thing.__doc__ or thing.__doc__.startswith(f"{name}(")
    }
    assert sorted(lacking) == []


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
