"""Runs the manual: each page's Python blocks in order, in one process, beside the spec files that it shows."""

import multiprocessing
import os
import re
import runpy
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def examples(page):
    return [block for block in blocks(page, "python") if not block.startswith("# not run:")]


def run_example(folder):
    import tests.files.warm  # noqa: F401 (the fork server would pass over an ImportError)

    os.chdir(folder)
    os.environ["TDSTREAM_HOME"] = str(folder / "home")
    runpy.run_path("example.py", run_name="__main__")


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    for block in blocks(page, "toml"):
        if named := re.match(r"# (\S+\.toml)\n", block):
            (tmp_path / named[1]).write_text(block)
    (tmp_path / "example.py").write_text("\n".join(examples(page)))
    (context := multiprocessing.get_context("forkserver")).set_forkserver_preload(["tests.files.warm", __name__])
    with ProcessPoolExecutor(1, context) as fresh:
        fresh.submit(run_example, tmp_path).result()


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor and path.exists() else []
            anchors = {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}
            if not path.exists() or (anchor and anchor not in anchors):
                broken.append(f"{page.name}: {target}#{anchor}")
    assert broken == []
