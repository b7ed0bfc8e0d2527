"""A mode is on exactly where PyTorch's own op would use TF32."""

import pytest
from helpers import python

# Each line changes the state that the one before left, and then gives (tf32, conv_tf32).
STEPS = {
    "pass": [False, True],
    "backends.cudnn.enabled = False": [False, False],
    "backends.cuda.matmul.allow_tf32 = True": [True, True],
    "os.environ['NVIDIA_TF32_OVERRIDE'] = '0'": [False, False],
    "backends.cudnn.enabled = True": [False, False],
    "os.environ['NVIDIA_TF32_OVERRIDE'] = '1'": [True, True],
    "del os.environ['NVIDIA_TF32_OVERRIDE']; torch.set_float32_matmul_precision('highest')": [False, True],
    "backends.cudnn.allow_tf32 = False": [False, False],
    "backends.cudnn.conv.fp32_precision = 'tf32'": [False, True],
    "backends.cudnn.conv.fp32_precision = backends.cuda.matmul.fp32_precision = 'none'": [False, False],
    "backends.fp32_precision = 'tf32'": [True, True],
    "backends.cudnn.fp32_precision = 'ieee'": [False, False],
}
PROGRAM = """
import json, os, sys, torch
from torch import backends
from autotune.definition.modes import MODES

modes, seen = [MODES["tf32"], MODES["conv_tf32"]], []
for step in sys.argv[1:]:
    exec(step)
    seen.append([mode.read() for mode in modes])
print(json.dumps(seen))
"""


def test_each_of_pytorchs_switches_is_followed():
    assert dict(zip(STEPS, python(PROGRAM, *STEPS), strict=True)) == STEPS


@pytest.mark.parametrize("setting", ["pass", "backends.cudnn.enabled = False"])
def test_what_is_written_is_read_despite_the_override(setting):
    writes = [f"[mode.write({on}) for mode in modes]" for on in (True, False)]
    seen = python(PROGRAM, setting, *writes, NVIDIA_TF32_OVERRIDE="0", TORCH_ALLOW_TF32_CUBLAS_OVERRIDE="1")
    assert seen == [[False, False], [True, True], [False, False]]
