"""The README's and the manual's examples run, their commands and flags are real, and their links lead somewhere."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import typer
from helpers import ROOT, cli, python

from autotune.cli import app

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FIRST_KERNEL = ROOT / "docs" / "first-kernel.md"
EXAMPLE_PAGES = [page for page in PAGES if page != FIRST_KERNEL]  # that one is followed step by step
# One process for all pages: it keeps their ops and settings from other tests, and imports TileLang once.
RUN_EXAMPLES = """
    import json, os, runpy, sys, traceback
    from contextlib import nullcontext
    from pathlib import Path
    import autotune

    sys.path.append(sys.argv[2])
    errors = {}
    for folder in sorted(Path(sys.argv[1]).iterdir()):
        os.chdir(folder)
        try:
            as_run = autotune.patch_tilelang() if folder.name == "README" else nullcontext()  # as `autotune run` does
            with autotune.configure(allow_torch=False), as_run:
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
    for page in EXAMPLE_PAGES:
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


@each_page([page for page in EXAMPLE_PAGES if blocks(page, "(?:python|yaml)")])
def test_the_examples_run(page, errors):
    assert errors[page.stem] is None, errors[page.stem]


def shell_lines(page):
    return [shlex.split(line, comments=True) for block in blocks(page, "sh") for line in block.splitlines() if line]


def test_the_first_kernel_is_tuned_and_served_as_its_page_shows(tmp_path, monkeypatch):
    for text in blocks(FIRST_KERNEL, "(?:python|yaml)"):
        (tmp_path / re.match(r"# (\S+)\n", text)[1]).write_text(text)
    monkeypatch.chdir(tmp_path)
    environment = {"AUTOTUNE_CACHE_DIR": str(tmp_path / "cache"), "CUDA_VISIBLE_DEVICES": ""}
    tune, call = shell_lines(FIRST_KERNEL)
    assert (tune[0], call[0]) == ("autotune", "python")

    tuned = cli(*tune[1:], **environment)
    assert tuned.returncode == 0, tuned.stderr
    header, row = (line.split() for line in blocks(FIRST_KERNEL, "text")[0].splitlines())
    printed = [line.split() for line in tuned.stdout.splitlines()]
    assert header in printed
    assert [len(line) for line in printed if line[:4] == row[:4]] == [len(row)]  # the times and the winner vary

    called = subprocess.run([sys.executable, *call[1:]], capture_output=True, text=True, env=os.environ | environment)
    assert called.returncode == 0, called.stderr
    assert called.stdout.split() == re.findall(r"print\(.*\)  # (\w+)", (tmp_path / call[1]).read_text()) != []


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


def real_commands(group, prefix=""):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from real_commands(command, f"{name} ")
        else:
            yield prefix + name, command


COMMANDS = dict(real_commands(typer.main.get_command(app)))


def documented_flags(name):
    """A row of commands.md is for the commands in its `commands` column, or else for the one in its heading."""
    for line in (ROOT / "docs" / "commands.md").read_text().splitlines():
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        if line.startswith("## "):
            heading = line.replace("autotune ", "")
        elif line.startswith("| flag |"):
            columns = cells
        elif line.startswith("| `-"):
            row = dict(zip(columns, cells, strict=True))
            if {name, name.split()[0]} & set(re.findall(r"`(.*?)`", row.get("commands", heading))):
                yield sorted(re.findall(r"`(-[\w-]+)", row["flag"])), row.get("default", "").strip("`")


def real_flags(name):
    """Typer's own defaults are all None. Those of the options' models are in the help, which is made from them."""
    for flag in COMMANDS[name].params:
        if flag.param_type_name == "option":
            shown = re.search(r" Default (\S+)\.$", flag.help)
            default = shown[1].removesuffix(".0") if shown else ""
            yield sorted([*flag.opts, *flag.secondary_opts]), "required" if flag.required else default


@pytest.mark.parametrize("name", COMMANDS)
def test_the_command_line_page_has_each_flag_once_with_its_default(name):
    assert sorted(documented_flags(name)) == sorted(real_flags(name))


def test_the_performance_page_is_made_from_the_results_files(tmp_path):
    page, copy = ROOT / "docs" / "performance.md", tmp_path / "performance.md"
    copy.write_text(re.sub(r"(?s)(<!-- (\w+) -->\n).*?(<!-- /\2 -->)", r"\1\3", page.read_text()))
    assert copy.read_text() != page.read_text()
    script, results = ROOT / "benchmarks" / "performance_page.py", ROOT / "docs" / "results" / "h100.json"
    subprocess.run([sys.executable, script, results, copy], check=True)
    models = [ROOT / "benchmarks" / "whole_models", "--report", "-o", results.with_name("h100-models.json")]
    subprocess.run([sys.executable, *models, "--page", copy], check=True)
    assert copy.read_text() == page.read_text()
    assert re.search(r"(?s)<!-- models -->.*<!-- /models -->", page.read_text())[0] in (ROOT / "README.md").read_text()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"(?ms)^```.*?^```", "", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page(PAGES)
def test_the_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_the_pages_that_the_code_names_exist():
    sources = [path for name in ("autotune", "kernels", "benchmarks") for path in (ROOT / name).rglob("*.py")]
    sources += [*ROOT.glob("manifests/*.yaml"), *ROOT.glob("search_spaces/*.yaml")]
    named = {name for path in sources for name in re.findall(r"docs/[\w-]+\.md", path.read_text())}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_every_page_is_linked_from_the_readme_or_the_list_of_ops():
    links = (ROOT / "README.md").read_text() + (ROOT / "docs" / "ops.md").read_text()
    assert [page.name for page in PAGES[1:] if f"{page.name})" not in links] == []
