import pytest
from helpers import python

import autotune

pytestmark = pytest.mark.quick

HEAD = "batch_norm:\n  workloads:\n"
HUNDRED = str(list(range(100)))
OVER = {
    "8 MiB": lambda: "#" * (8 << 20) + "\n",
    "300,000 keys and values": lambda: "a: [" + "1," * 300_000 + "]",
    "32 levels": lambda: "a: " + "[" * 100_000,
    "32 levels; flatten": lambda: "a0: &a0 x\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(40)),
    "2,000,000 values": lambda: (
        "a0: &a0 {}\n" + "".join(f"a{i + 1}: &a{i + 1} {{<<: [*a{i}, *a{i}, *a{i}]}}\n" for i in range(14))
    ),
    "10,000 characters": lambda: "a: " + "b" * 10_001,
    "1,000 characters": lambda: HEAD + "    - {x_shape: [2, 2], label: " + "b" * 1001 + "}",
    "64 dimensions": lambda: HEAD + f"    - {{x_shape: {[1] * 65}}}",
    "100,000 workloads": lambda: HEAD + f"    - {{sweep: {{A: {HUNDRED}, B: {HUNDRED}, C: {HUNDRED}}}}}",
    "100,000 workloads; sweep": lambda: (
        HEAD + f"    - {{dtypes: [half, float], direction: both, sweep: {{A: {HUNDRED}, B: {HUNDRED}}}}}\n" * 3
    ),
}


@pytest.mark.parametrize("limit", OVER)
def test_input_over_a_limit_is_refused_by_name(load, limit):
    with pytest.raises(autotune.ManifestError, match=rf"m\.yaml:\d+: .*over the limit of {limit}"):
        load(OVER[limit]())


def test_the_command_refuses_before_it_imports_pytorch(tmp_path):
    (tmp_path / "m.yaml").write_text(OVER["100,000 workloads"]())
    code = """
        import json, sys
        from autotune.cli import main
        statuses = []
        for sys.argv[1] in ("tune", "bench", "report"):
            try:
                main()
            except SystemExit as stop:
                statuses.append(stop.code)
        print(json.dumps([statuses, "torch" in sys.modules]))
    """
    assert python(code, "", tmp_path) == [[2, 2, 2], False]
