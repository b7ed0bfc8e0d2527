"""The README's and the manual's examples run, their commands exist, and their links lead somewhere."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest
import typer
from helpers import ROOT, python

from autotune.cli import app

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# One process for all pages: it keeps their ops and settings from other tests, and imports TileLang once.
RUN_EXAMPLES = """
    import json, os, runpy, sys, traceback
    from pathlib import Path
    import autotune

    sys.path.append(sys.argv[2])
    errors = {}
    for folder in sorted(Path(sys.argv[1]).iterdir()):
        os.chdir(folder)
        try:
            with autotune.configure(allow_torch=False):
                for manifest in sorted(folder.glob("*.yaml")):
                    assert autotune.tune(manifest, device="cpu", dry_run=True)
                runpy.run_path(str(folder / "example.py"), run_name="__main__")
            errors[folder.name] = None
        except Exception:
            errors[folder.name] = traceback.format_exc()
    print(json.dumps(errors))
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def each_page(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.stem)


@pytest.fixture(scope="module")
def errors(tmp_path_factory, shared_cache):
    """A page's Python blocks run as one script, and its manifests are loaded."""
    root = tmp_path_factory.mktemp("pages")
    for page in PAGES:
        (folder := root / page.stem).mkdir()
        (folder / "example.py").write_text("\n".join(blocks(page, "python")))
        shutil.copy(ROOT / "manifest.yaml", folder)
        (folder / "my_ops.py").write_text(next((each for each in blocks(page, "python") if "# my_ops.py" in each), ""))
        for number, text in enumerate(blocks(page, "yaml")):
            if text.startswith("- "):  # rows alone
                text = "batch_norm:\n  workloads:\n" + re.sub(r"(?m)^", "    ", text)
            if "workloads:" in text:
                (folder / f"{number}.yaml").write_text(text)
    return python(RUN_EXAMPLES, root, ROOT / "examples" / "existing", AUTOTUNE_CACHE_DIR=str(shared_cache))


@each_page([page for page in PAGES if blocks(page, "(?:python|yaml)")])
def test_the_examples_run(page, errors):
    assert errors[page.stem] is None, errors[page.stem]


def shell_lines(page):
    return [shlex.split(line, comments=True) for block in blocks(page, "sh") for line in block.splitlines() if line]


@each_page([page for page in PAGES if blocks(page, "sh")])
def test_the_commands_and_their_flags_and_files_exist(page):
    for program, *words in shell_lines(page):
        if program == "autotune":
            command = typer.main.get_command(app)
            while hasattr(command, "commands"):
                command = command.commands[words.pop(0)]
            known = {name for each in command.params for name in (*each.opts, *each.secondary_opts)}
            ours = words[: words.index("--")] if "--" in words else words
            assert {word for word in ours if word.startswith("-")} <= known
        elif program == "make":
            assert f"\n{words[0]}:" in (ROOT / "Makefile").read_text()
        for word in words:
            if word.startswith(("manifests/", "benchmarks/", "examples/")) and "{" not in word:
                assert (ROOT / word).exists(), word


def test_the_performance_page_is_made_from_the_results_file(tmp_path):
    page, copy = ROOT / "docs" / "performance.md", tmp_path / "performance.md"
    copy.write_text(re.sub(r"(?s)(<!-- (\w+) -->\n).*?(<!-- /\2 -->)", r"\1\3", page.read_text()))
    assert copy.read_text() != page.read_text()
    script, results = ROOT / "benchmarks" / "performance_page.py", ROOT / "docs" / "results" / "h100.json"
    subprocess.run([sys.executable, script, results, copy], check=True)
    assert copy.read_text() == page.read_text()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"(?ms)^```.*?^```", "", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page(PAGES)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_every_page_is_linked_from_the_readme_or_the_list_of_ops():
    links = (ROOT / "README.md").read_text() + (ROOT / "docs" / "ops.md").read_text()
    assert [page.name for page in PAGES[1:] if f"{page.name})" not in links] == []
