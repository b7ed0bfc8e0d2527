"""A template's hash moves with what it computes, and with nothing else."""

import importlib
import itertools
import sys

import pytest

from autotune.definition import fingerprint

FILES = {
    "__init__.py": "",
    "pieces.py": "WIDTH = 4\n\ndef load(x):\n    return x * WIDTH\n\ndef unused():\n    return 1\n",
    "more.py": "class Tile:\n    def size(self):\n        return 7\n",
    "template.py": (
        "from . import more\nfrom .pieces import load\n\nOTHER = 5\n\n"
        "def helper(x):\n    return load(x) + more.Tile().size()\n\n"
        "def kernel(block):\n    '''Docs.'''\n    return f'{helper(block):>{block}}'\n"
    ),
}
_names = itertools.count()


@pytest.fixture
def hashes(tmp_path, monkeypatch):
    """The hashes, by name and then by object, of the package after one edit."""
    monkeypatch.syspath_prepend(tmp_path)

    def of(file="template.py", old="", new=""):
        assert old in FILES[file]
        package = f"package{next(_names)}"
        (tmp_path / package).mkdir()
        for name, text in FILES.items():
            (tmp_path / package / name).write_text(text.replace(old, new) if name == file else text)
        importlib.invalidate_caches()
        by_name = fingerprint.of_name(f"{package}.template", "kernel")
        assert package not in sys.modules
        return by_name, fingerprint.of_object(importlib.import_module(f"{package}.template").kernel)

    return of


@pytest.mark.parametrize(
    "edit",
    [
        ("template.py", "'''Docs.'''", "'''Other docs.'''  # and a comment"),
        ("template.py", "load(x) + more", "load(\n        x,\n    )  +  more"),
        ("template.py", "OTHER = 5", "\n\nOTHER = 6"),
        ("pieces.py", "return 1", "return 2"),
    ],
)
def test_edits_that_change_nothing(hashes, edit):
    assert hashes(*edit) == hashes()


def test_a_files_place_is_no_part_of_it(hashes):
    edit = ("template.py", "return f'", "print(__file__, __name__)\n    return f'")
    assert hashes(*edit) == hashes(*edit)


@pytest.mark.parametrize(
    "edit",
    [
        ("template.py", ":>{block}", ":<{block}"),
        ("template.py", "load(x) +", "load(x) -"),
        ("pieces.py", "x * WIDTH", "x + WIDTH"),
        ("pieces.py", "WIDTH = 4", "WIDTH = 8"),
        ("more.py", "return 7", "return 8"),
    ],
)
def test_edits_to_the_template_or_a_helper(hashes, edit):
    assert all(after != before for after, before in zip(hashes(*edit), hashes(), strict=True))


def test_the_hash_is_the_same_on_every_python(hashes):
    assert hashes()[0] == "d45e28da27190d0a705b3ce6"


def test_values_that_a_template_closes_over_count():
    def make(factor):
        return lambda x: x * factor

    assert fingerprint.of_object(make(2)) == fingerprint.of_object(make(2)) != fingerprint.of_object(make(3))


def test_a_jit_kernels_options_count_but_not_its_tuning_configs():
    import tilelang
    from toy_ops import scale_kernel

    options = [{}, {"out_idx": [1]}, {"pass_configs": {"tl.enable_fast_math": True}}, {"compile_flags": ["-O1"]}]
    assert len({fingerprint.of_object(tilelang.jit(**each)(scale_kernel)) for each in options}) == len(options)
    tuned = [tilelang.autotune(configs=[{"block": block}])(tilelang.jit(scale_kernel)) for block in (8, 16)]
    assert fingerprint.of_object(tuned[0]) == fingerprint.of_object(tuned[1])
