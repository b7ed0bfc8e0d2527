import json
import unicodedata

import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import Tensor

import autotune
from autotune.core import yamlfile
from autotune.core.yamlvalues import Mistakes, typed
from autotune.definition.spacefile import knobs_in

pytestmark = pytest.mark.quick

CLEAN = """\
batch_norm:
  space:
    block: [16, 64]
  workloads:
    - {x_shape: [8, 64], dtypes: [float16], training: true, eps: 0.001, label: 第一层😀, tags: [café], calls: 1000}
    - x_shape: [4, 4, 4, 4]
      training: false
"""
SPACE = "cpu:\n  tiled:\n    block: [16, 64]\n    wide: [true, false]\n    ratio: [0.001]\n"
SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "big-endian utf-16": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "crlf, and tabs on blank lines": lambda text: text.replace("\n", "\r\n\t\r\n").encode(),
    "json in utf-16": lambda text: json.dumps(yaml.safe_load(text)).encode("utf-16"),
    "joined files": lambda text: b"#\n" + text.encode("utf-8-sig") + b"\x1a",
    "no-break spaces": lambda text: text.replace(" ", "\xa0").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "json": lambda text: json.dumps(yaml.safe_load(text)).encode(),
    "json with tabs": lambda text: json.dumps(yaml.safe_load(text), indent="\t").encode(),
    "sorted block style": lambda text: yaml.safe_dump(yaml.safe_load(text)).encode(),
    "document markers": lambda text: f"---\n{text}...\n---\n".encode(),
    "tabs on blank lines": lambda text: text.replace("\n", "\n\t\n").encode(),
    "decomposed accents": lambda text: unicodedata.normalize("NFD", text).encode(),
    "a block for anchors": lambda text: ("shared: &b [16, 64]\n" + text.replace("[16, 64]", "*b")).encode(),
    "quoted numbers": lambda text: text.replace("16, 64", "'16', \"64\"").replace("0.001", "'0.001'").encode(),
    "exponents": lambda text: text.replace("0.001", "1e-3").replace("1000", "1e3").encode(),
    "parentheses": lambda text: text.replace("[16, 64]", "(16, 64)").encode(),
    "no brackets": lambda text: text.replace("[16, 64]", "16, 64").replace("[0.001]", "0.001").encode(),
    "other booleans": lambda text: text.replace("true", "Yes").replace("false", "'False'").encode(),
    "blank items": lambda text: text.replace("[16, 64]", "\n      - 16\n      -\n      - 64").encode(),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_manifest_gives_the_same_entries_however_it_is_saved(load, way):
    assert described(load(SAVED[way](CLEAN))) == described(load(CLEAN))


def described(entries):
    return repr([(e.id, e.workload.key, e.workload.scalars, e.overrides, e.tags, e.calls) for e in entries])


@pytest.mark.parametrize("way", SAVED)
def test_so_does_a_search_space_file(tmp_path, way):
    (tmp_path / "space.yaml").write_bytes(SAVED[way](SPACE))
    knobs = sorted(knobs_in(tmp_path / "space.yaml", "cpu", "tiled").items())
    assert repr(knobs) == "[('block', [16, 64]), ('ratio', [0.001]), ('wide', [True, False])]"


UNREADABLE = {
    "utf-16 with no bom": (lambda text: text.encode("utf-16-be"), r"\d: .*not text.*save the file as UTF-8"),
    "utf-32": (lambda text: text.encode("utf-32"), r"1: .*U\+0000 is not text.*save the file as UTF-8"),
    "latin-1": (
        lambda text: b"#\r\n# caf\xe9\r\n" + text.encode(),
        r"2: not text in UTF-8 \(invalid continuation byte, 0xE9\); save the file as UTF-8",
    ),
    "half a character": (
        lambda text: "#\r\n#\r\n".encode("utf-16") + b"c",
        r"3: not text in UTF-16.*truncated.*save the file as UTF-8",
    ),
}


@pytest.mark.parametrize("way", UNREADABLE)
def test_what_is_not_text_is_refused_with_its_line_and_a_fix(load, tmp_path, way):
    save, message = UNREADABLE[way]
    with pytest.raises(autotune.ManifestError, match=rf"m\.yaml:{message}"):
        load(save(CLEAN))
    (tmp_path / "space.yaml").write_bytes(save(SPACE))
    with pytest.raises(autotune.ManifestError, match=rf"space\.yaml:{message}"):
        knobs_in(tmp_path / "space.yaml", "cpu", "tiled")


@pytest.mark.parametrize(
    ("clean", "written"),
    [
        *(("[float16]", dtype) for dtype in ("[fp16]", "half", "[torch.float16]", "'Float16'", "[half, fp16]")),
        ("dtypes: [float16]", "dtype: float16"),
        *(("[8, 64]", shape) for shape in ("(8, 64)", "(8,64,)", "8x64", "8 X 64", "'[8, 64]'", "['8', 64.0]")),
        ("[8, 64]", "!!python/tuple [8, 64]"),
        ("[4, 4, 4, 4]", "torch.Size([4, 4, 4, 4])"),
        ("x_shape: [4, 4, 4, 4]\n      training: false", "{x_shape: (4, 4, 4, 4), training: 0}"),
        ("[café]", "café"),
        ("{x_shape: [8, 64],", "{<<: [{x_shape: [8, 64], calls: 1}, {x_shape: [1]}],"),
        (
            "training: false",
            "training: false\n      label:\n      dtypes: []\n      eps:\n      sweep:\n    -\n    - {}",
        ),
        ("batch_norm:", "imports:\ntuning:\nbatch_norm_relu:\nBatchNormBwdOp: {workloads: , space: }\nbatch_norm:"),
    ],
)
def test_other_spellings_give_the_same_entries(load, clean, written):
    assert clean in CLEAN
    assert described(load(CLEAN.replace(clean, written))) == described(load(CLEAN))


@pytest.mark.parametrize("text", ["no", "1e3", "1.10", "007", "0x10", "2024-01-01", "None", "fc (a, b)", "طبقة"])
def test_labels_and_tags_stay_as_typed(rows, text):
    (entry,) = rows(f"{{x_shape: [2, 3], training: true, label: {text}, tags: [{text}]}}")
    assert (entry.id, entry.tags) == (f"{text}-float32", (text,))


def test_an_argument_is_read_by_its_type(rows):
    @autotune.op(autotune.Template("unused:kernel"))
    def assorted(
        x: Tensor, mode: str, count: int, dims: list[int], stride: int | tuple[int, int], to: torch.dtype, top: float
    ) -> Tensor:
        return x

    row = "{x_shape: 6, mode: off, count: '3', dims: 1, stride: %s, to: half, top: inf}"
    first, second = rows(row % "(2, 2)", row % "2", op="assorted")
    expected = {"mode": "off", "count": 3, "dims": (1,), "stride": (2, 2), "to": torch.float16, "top": float("inf")}
    assert (first.workload.statics, first.workload["x"].shape, second.workload["stride"]) == (expected, (6,), 2)


def test_a_space_files_words_stay_words_and_its_mistakes_come_at_once(tmp_path):
    (tmp_path / "good.yaml").write_text("CPU:\n  a: {mode: [off, fast], size: [auto, 8, null]}\n  b:\ncuda:\n")
    assert knobs_in(tmp_path / "good.yaml", "cpu", "a") == {"mode": ["off", "fast"], "size": ["auto", 8, None]}
    assert knobs_in(tmp_path / "good.yaml", "cpu", "b") == {}
    (tmp_path / "bad.yaml").write_text("cpu:\n  a:\n    x: []\n    y: [1 2]\n    y: 1\n  b: 3\ncdua: {}\n")
    with pytest.raises(autotune.ManifestError) as caught:
        knobs_in(tmp_path / "bad.yaml", "cpu", "a")
    causes = ["3: the knob x has no values", "4: the knob y", "5: the key 'y' repeats", "6: b must map", "7: unknown"]
    assert all(cause in line for cause, line in zip(causes, str(caught.value).splitlines(), strict=True))


TEXT = st.text(st.sampled_from("abn0 1e.,:#-'\"\\[]{}()é😀"), max_size=6)
DATA = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT.map(str.strip), inner, max_size=3),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(DATA, st.sampled_from([None, "\t"]))
def test_any_json_reads_back(tmp_path_factory, data, indent):
    path = tmp_path_factory.getbasetemp() / "any.json"
    path.write_text(json.dumps({"data": data}, indent=indent))
    assert typed(yamlfile.read(path, Mistakes()).root, quoted_too=False) == {"data": data}


KEYS = ["x_shape", "x_strides", "x_align", "x_dtype", "weight", "training", "eps", "label", "tags", "dtypes", "devices"]
KEYS += ["sweep", "direction", "requires_grad", "memory_format", "inputs", "calls", "residual", "N"]
VALUES = st.sampled_from(["both", "N", "", 0, 2, [2, 3], ["N", 3], {"N": [2]}, {"direction": ["both"]}]) | DATA


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=2))
def test_any_row_loads_or_is_refused_with_its_place(load, row):
    try:
        loaded = load(yaml.safe_dump({"batch_norm_relu": {"workloads": [{"x_shape": "2x3", **row}]}}))
    except autotune.ManifestError as error:
        assert all("m.yaml:" in line for line in str(error).splitlines())  # noqa: PT017 - either outcome is right
    else:
        assert len({(entry.op.name, entry.id) for entry in loaded}) == len(loaded) > 0


def test_gpu_means_cuda(rows):
    assert rows("{x_shape: [8, 4], training: true, device: GPU}")[0].devices == ("cuda",)


@pytest.mark.parametrize(
    ("keys", "cause"), [("eps: [1]", "eps must be one float, not .1"), ("dtypes: fp16, bf16", "'bf16'.* in brackets")]
)
def test_a_list_in_the_wrong_place_is_explained(rows, keys, cause):
    with pytest.raises(autotune.ManifestError, match=rf"m\.yaml:3: .*{cause}"):
        rows(f"{{x_shape: [8, 4], {keys}}}")
