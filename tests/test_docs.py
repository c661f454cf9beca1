"""Runs the manual, and compares what it prints with what it says. docs/internals.md has the rules for its examples."""

import ast
import contextlib
import io
import multiprocessing
import os
import re
import shlex
import shutil
import sys
import tokenize
import types
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

FENCE = re.compile(r"^```(\w*)\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.MULTILINE | re.DOTALL)
NUMBER = r"-?\d+(?:,\d{3})*(?:\.(?!\.\.)\d*)?(?:e[-+]?\d+)?"
TOKEN = re.compile(rf"\.\.\.|~?{NUMBER}|[^\W\d]\w*|\S")


class Block(NamedTuple):
    page: Path
    line: int
    language: str
    code: str
    output: str | None


def blocks(page):
    text = page.read_text()
    return [Block(page, text.count("\n", 0, each.start()) + 2, *each.groups()) for each in FENCE.finditer(text)]


def is_example(block):
    if block.language == "sh":
        return block.output is not None
    return block.language == "python" and not block.code.startswith("# not run:")


def continued(page):
    found = re.search(r"examples continue those of \[[^]]*\]\(([^)#]*)", page.read_text())
    return found and page.parent / found[1]


def same_token(stated, printed):
    if not (re.fullmatch(f"~?{NUMBER}", stated) and re.fullmatch(NUMBER, printed)):
        return stated == printed
    if stated.startswith("~"):
        return True
    digits, _, exponent = stated.partition("e")
    places = 8 if digits.endswith(".") else len(digits.partition(".")[2])  # NumPy prints 1.00000000 as `1.`
    gap = abs(float(stated.replace(",", "")) - float(printed.replace(",", "")))
    return gap <= 0.500001 * 10.0 ** (int(exponent or 0) - places)


def agrees(stated, printed):
    words, reached = TOKEN.findall(printed), {0}  # how many of the printed words the statement may have accounted for
    for token in TOKEN.findall(stated):
        if token == "...":
            reached = set(range(min(reached), len(words) + 1))
        elif not (reached := {at + 1 for at in reached if at < len(words) and same_token(token, words[at])}):
            return False
    return len(words) in reached


def run_python(block, namespace):
    """Yields the line, the statement and the output of each `print` with a comment, and then of the rest together."""
    code = "\n" * (block.line - 1) + block.code  # so that a traceback has the page's own line numbers
    tree, tokens = ast.parse(code), tokenize.generate_tokens(io.StringIO(code).readline)
    comments = {each.start[0]: each.string[1:].partition("; ")[0] for each in tokens if each.type == tokenize.COMMENT}
    calls = [each for each in ast.walk(tree) if isinstance(each, ast.Call) and getattr(each.func, "id", "") == "print"]
    ends = {call.lineno: call.end_lineno for call in calls if call.end_lineno in comments}
    outputs, rest = {line: io.StringIO() for line in ends}, io.StringIO()

    def record(*values, **options):
        print(*values, **options, file=outputs.get(sys._getframe(1).f_lineno, rest))

    namespace["print"] = record
    exec(compile(tree, block.page, "exec"), namespace)
    yield from ((line, comments[ends[line]], output.getvalue()) for line, output in outputs.items())
    yield block.line, block.output or "", rest.getvalue()


def run_commands(block):
    from tdstream.cli.main import main

    with contextlib.redirect_stdout(io.StringIO()) as output:
        for program, *arguments in (shlex.split(line, comments=True) for line in block.code.splitlines()):
            assert program == "tdstream", f"{block.page.name}:{block.line}: only tdstream's commands can be checked"
            assert not main(arguments, "tdstream", standalone_mode=False)
    yield block.line, block.output, output.getvalue()


def run_pages(pages, folder):
    import tests.files.warm  # noqa: F401 (the fork server would pass over an ImportError)

    os.chdir(folder)
    os.environ["TDSTREAM_HOME"] = str(folder / "home")
    shutil.copytree(ROOT / "specs", "specs")
    script = sys.modules["__main__"] = types.ModuleType("__main__")
    wrong = []
    for block in (block for page in pages for block in blocks(page)):
        if block.language == "toml" and (named := re.match(r"# (\S+\.toml)\n", block.code)):
            Path(named[1]).write_text(block.code)
        elif is_example(block):
            results = run_commands(block) if block.language == "sh" else run_python(block, vars(script))
            wrong += [
                f"{block.page.name}:{line} states {stated.strip() or 'nothing'}, but prints {printed.strip()}"
                for line, stated, printed in results
                if not agrees(stated, printed)
            ]
    return wrong


def misstatements(pages, folder):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.files.warm", "tdstream.jit.compiler", __name__])
    with ProcessPoolExecutor(1, context) as fresh:
        return fresh.submit(run_pages, pages, folder).result()


FIRST_PAGES = [page for page in PAGES if any(map(is_example, blocks(page))) and not continued(page)]


@pytest.mark.parametrize("page", FIRST_PAGES, ids=lambda page: page.name)
def test_examples_print_what_they_state(page, tmp_path):
    wrong = misstatements([page, *(later for later in PAGES if continued(later) == page)], tmp_path)
    assert not wrong, "\n".join(wrong)


def test_every_continued_page_is_run():
    assert {continued(page) for page in PAGES} <= {None, *FIRST_PAGES}


def test_wrong_and_unstated_values_are_found(tmp_path):
    (page := tmp_path / "page.md").write_text(
        "```python\nprint(2 / 3)  # 0.67; right\nprint(2 / 3)  # 0.66\nif False:\n    print(1)  # 1\n```\n\n"
        "```python\nprint(5)\n```\n\n"
        "```python\nprint(6)\n```\n\n```text\n7\n```\n\n"
        "```sh\ntdstream value --help\n```\n\n```text\nUsage: tdstream value ...\n```\n\n"
        "```sh\ntdstream value --help\n```\n\n```text\nUsage: tdstream rank ...\n```\n"
    )
    places = [each.split()[0] for each in misstatements([page], tmp_path)]
    assert places == [f"page.md:{line}" for line in (3, 5, 9, 13, 29)]


@pytest.mark.parametrize(
    ("stated", "right", "wrong"),
    [
        ("[17.33]", "[17.3333]", "[17.336]"),
        ("67", "66.6", "67.6"),
        ("[1. 2.]", "[1.  2.]", "[1.2 2. ]"),
        ("-0.5", "-0.5", "0.5"),
        ("1.2e-05", "0.0000123", "0.000013"),
        ("100,000 rows", "100,000 rows", "100,001 rows"),
        ("[nan] converged", "[nan] converged", "[0.] converged"),
        ("~0.7 s ago", "12 s ago", "nan s ago"),
        ("a ... 3", "a 1 b 2 3", "a 1 b 3 2"),
        ("1 2", "1\n2\n", "1 2 3"),
    ],
)
def test_a_statement_holds_to_its_digits(stated, right, wrong):
    assert agrees(stated, right)
    assert not agrees(stated, wrong)


def test_the_readme_lists_every_page():
    table = PAGES[0].read_text().partition("## Manual")[2]
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in table] == []


def test_every_command_is_listed():
    from tdstream.cli.main import COMMANDS

    rows = re.findall(r"^\| (.*?) \|", (ROOT / "docs/cli.md").read_text(), re.MULTILINE)
    assert set(COMMANDS) - set(re.findall(r"`(\w+)", " ".join(rows))) == set()


def test_links_lead_somewhere():
    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor and path.exists() else []
            anchors = {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}
            if not path.exists() or (anchor and anchor not in anchors):
                broken.append(f"{page.name}: {target}#{anchor}")
    assert broken == []
