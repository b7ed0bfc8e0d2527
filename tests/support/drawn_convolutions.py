"""Random channels-last convolutions whose results are exact."""

import torch

from autotune import ops

DIRECTIONS = ("forward", "input", "weight")


def drawn_convolution(rng, direction, ins, batch, dtype, device):
    """An op, its arguments and its options. Values are small integers, whose sums are exact."""

    def tensor(*shape):
        return torch.empty(shape, dtype=dtype, device=device, memory_format=torch.channels_last).random_(-2, 3)

    stride, padding = rng.choices([1, 1, 2, 3], k=2), rng.choices([0, 1, 3], k=2)
    dilation = [rng.choice([1, 2]) if each == 1 and ins > 8 else 1 for each in stride]
    input = tensor(batch, ins, rng.randint(7, 10), rng.randint(7, 10))
    weight = tensor(rng.choice([8, 40, 72]), ins, *rng.choices([1, 1, 2, 3, 4], k=2))
    grad_out = tensor(*torch.conv2d(input.to("meta"), weight.to("meta"), None, stride, padding, dilation).shape)
    function, *arguments = {
        "forward": (ops.conv2d, input, weight),
        "input": (ops.conv2d_input_gradient, grad_out, weight, input.shape),
        "weight": (ops.conv2d_weight_gradient, grad_out, input, weight.shape),
    }[direction]
    return function, arguments, {"stride": stride, "padding": padding, "dilation": dilation, "channels_last": True}


def expected(function, arguments, options):
    return (
        function.definition.reference(*(x.double() if torch.is_tensor(x) else x for x in arguments), **options)
        .round()
        .float()
    )
