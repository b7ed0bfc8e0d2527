"""What TMA is told for a convolution on Hopper, followed on a CPU."""

import itertools
import math
import random

import pytest
import torch
from autotune_kernels.convolution.cuda.dense import im2col_configs
from autotune_kernels.convolution.cuda.dense.folded_configs import folded_problem
from autotune_kernels.convolution.problem import problem_of
from drawn_convolutions import DIRECTIONS, drawn_convolution, expected
from helpers import H100, request_for, workload_of

from autotune import ops


def box(memory, view, corner, runs, length):
    """What TMA copies, by the rules in the PTX manual."""
    spots = [[corner[1] + run, *corner[2:]] for run in range(runs)]
    if window := view.window:
        ends = [size + upper for size, upper in zip(view.sizes[1:3], window.upper, strict=True)]
        across, down = map(range, window.lower, ends, window.stride)
        first = (corner[3] * len(down) + down.index(corner[2])) * len(across) + across.index(corner[1])
        places = [divmod(pixel, len(across)) for pixel in range(first, first + runs)]
        spots = [[across[x] + corner[4], down[y % len(down)] + corner[5], y // len(down)] for y, x in places]
        assert min(corner[4:]) >= 0
    spots, within = torch.tensor(spots), corner[0] + torch.arange(length)
    inside = ((spots >= 0) & (spots < torch.tensor(view.sizes[1:]))).all(1)[:, None] & (within < view.sizes[0])
    return memory[((spots @ torch.tensor(view.pitches))[:, None] + within) * inside] * inside


def stage(memory, operand, extent, depth, step_depth, phase):
    """All of an operand's rows or columns, for one step."""
    if operand.along_depth:
        return box(memory, operand.view, operand.corner(0, depth, phase), extent, step_depth)
    length = math.gcd(step_depth, operand.unit)
    corners = [operand.corner(start, depth, phase) for start in range(0, extent, length)]
    return torch.cat([box(memory, operand.view, each, step_depth, length).T for each in corners])[:extent]


def computed(problem, product, arguments):
    *specs, result = im2col_configs.tensors_of(problem).values()
    memories = [spec.empty("cpu").copy_(each) for spec, each in zip(specs, arguments, strict=False)]
    memories = [each.as_strided((each.numel(),), (1,)).double() for each in memories]
    sides = list(zip(memories, (product.left, product.right), (product.rows, product.columns), strict=True))
    matrix = torch.full((result.numel // product.columns, product.columns), math.nan)
    for phase in range(product.phase_count):
        sums = torch.zeros(product.rows, product.columns)
        for step in range(product.phases.steps(phase) if product.phases else product.steps):
            left, right = (stage(*side, step * product.step_depth, product.step_depth, phase) for side in sides)
            sums += left @ right.T
        for row in range(product.rows):
            place, limits = product.phases.result_row(row, phase) if product.phases else (row, [])
            if all(index < limit for index, limit in limits):
                matrix[place] = sums[row]
    return matrix.as_strided(result.shape, result.element_strides)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_the_boxes_make_the_convolution(direction):
    rng = random.Random(0)
    for _ in range(16):
        dtype = rng.choice([torch.float16, torch.float32])
        function, arguments, options = drawn_convolution(rng, direction, rng.choice([16, 80]), 2, dtype, "cpu")
        problem = problem_of(workload_of(function, *arguments, **options))
        actual = computed(problem, im2col_configs.product_of(problem), arguments)
        assert torch.equal(actual, expected(function, arguments, options)), problem


def test_a_folded_convolution_is_the_same_one():
    def fold(tensor, spec, stride, padding):
        height, width = (size * step for size, step in zip(spec.shape[2:], stride, strict=True))
        padded = torch.nn.functional.pad(tensor, (padding[1], width, padding[0], height))[:, :, :height, :width]
        blocks = [padded[:, :, y :: stride[0], x :: stride[1]] for y, x in itertools.product(*map(range, stride))]
        return torch.cat([*blocks, torch.zeros(spec.shape)], 1)[:, : spec.shape[1]]

    rng = random.Random(0)
    for _ in range(12):
        function, (input, weight), options = drawn_convolution(rng, "forward", 3, 2, torch.float16, "cpu")
        problem = problem_of(workload_of(function, input, weight, **options))
        inner, stride = folded_problem(problem), problem.stride
        folded = fold(input, inner.input, stride, problem.padding), fold(weight, inner.weight, stride, (0, 0))
        actual = computed(inner, im2col_configs.product_of(inner, joins_taps=True), folded)
        assert torch.equal(actual, expected(function, (input, weight), options)), problem


@pytest.mark.parametrize("direction", DIRECTIONS[:2])
def test_a_folded_convolution_of_one_row_of_one_image_is_traced(direction):
    """TileLang makes a plain number of each index along a size of 1."""
    input, weight, grad_out = (
        torch.empty(shape, dtype=torch.float16, device="meta", memory_format=torch.channels_last)
        for shape in ((1, 3, 1, 2**25 - 1), (72, 3, 1, 5), (1, 72, 1, 2**24 - 2))
    )
    function, *arguments = (
        (ops.conv2d, input, weight)
        if direction == "forward"
        else (ops.conv2d_input_gradient, grad_out, weight, input.shape)
    )
    op, workload = function.definition, workload_of(function, *arguments, stride=2, channels_last=True)
    request = request_for(op, workload, op.default_config(workload, H100), H100)
    assert request.config["strategy"] == "folded"
    assert request.program
