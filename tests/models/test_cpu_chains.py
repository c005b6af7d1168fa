"""The CPU's inference kernels against stock layers in float64."""

import copy
import os
import subprocess
import sys

import pytest
import torch

from tests.conftest import ROOT
from yolo_cuda.models import Architecture, Network
from yolo_cuda.models.cpu_chains import ChainBlock, chain_layers
from yolo_cuda.models.layers import Conv, Dropout, MaxPool, Route, Shortcut, Yolo

IMAGE_SIZES = [(1, 1, 1), (2, 2, 3), (1, 13, 8), (3, 5, 21), (1, 34, 19)]


def conv(filters, size=1, stride=1, groups=1, activation="leaky", padding=None):
    return Conv(filters, size, stride, size // 2 if padding is None else padding, groups, activation=activation)


def folded_network(*layers):
    """The layers, with the output of the last as the result."""
    head = [Route((0,)), conv(6, activation="linear"), Yolo(((8, 8),))]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = Network(Architecture((*layers, *head), 1, (32, 32))).folded()
        for name, parameter in network.named_parameters():
            parameter.normal_(std=0.3 if name.endswith("bias") else parameter[0].numel() ** -0.5)
    network.steps = tuple(step._replace(release=()) for step in network.steps if step.output < len(layers))
    return network


def run(network, images):
    outputs = {-1: images}
    for step in network.steps:
        outputs[step.output] = network.blocks[step.block](*(outputs[source] for source in step.inputs))
    return outputs[step.output]


def chained(network):
    twin = copy.deepcopy(network)
    chain_layers(twin)
    return twin


def assert_chained_is_stock(network, calls, sizes=IMAGE_SIZES):
    ours, stock = chained(network), network.double()
    assert [type(ours.blocks[step.block]) is ChainBlock for step in ours.steps] == calls
    for batch, height, width in sizes:
        images = torch.randn(batch, 3, height, width, generator=torch.Generator().manual_seed(0))
        torch.testing.assert_close(run(ours, images), run(stock, images.double()).float(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("channels", [4, 7, 8, 13, 16, 24, 48, 65, 112])
def test_each_kernel_at_each_width(channels):
    layers = [
        conv(channels, 3, activation="linear"),
        conv(channels, 3, groups=channels),
        conv(17),
        conv(channels, 3, activation="relu"),
        conv(channels, 5, groups=channels, activation="linear"),
        MaxPool(2, 1, 1),
    ]
    assert_chained_is_stock(folded_network(*layers), [True])


@pytest.mark.parametrize(
    "layer",
    [
        *(MaxPool(*window) for window in [(2, 2, 1), (3, 2, 2), (13, 1, 12), (2, 2, 0), (3, 3, 0)]),
        *(conv(8, size, stride, 8, padding=pad) for size, stride, pad in [(3, 2, 1), (5, 2, 2), (3, 1, 0), (1, 1, 2)]),
        *(conv(9, size, stride, padding=pad) for size, stride, pad in [(3, 1, 1), (5, 2, 2), (4, 3, 0), (1, 2, 2)]),
    ],
    ids=str,
)
def test_windows(layer):
    assert_chained_is_stock(folded_network(conv(8), layer), [True], IMAGE_SIZES[2:])


@pytest.mark.parametrize("activation", ["leaky", "mish", "swish"])
def test_residuals_stay_inside_a_chain(activation):
    layers = [conv(20, 3), conv(16), conv(20, 3, activation=activation), Shortcut(0)]
    layers += [conv(20, activation=activation), Dropout(0.5), Shortcut(3), conv(20, 3, groups=20), Shortcut(0)]
    assert_chained_is_stock(folded_network(*layers), [True])


def test_a_chain_ends_where_another_layer_reads_it():
    layers = [conv(8), conv(8), conv(8), conv(8, 3, groups=2), conv(8), Shortcut(1), conv(3), Route((6, 2)), conv(8)]
    assert_chained_is_stock(folded_network(*layers), [True, True, False, False, False, False, True])


def test_the_bits_do_not_depend_on_threads_or_batch():
    network = chained(folded_network(conv(32), conv(160, 3), conv(160, 3, groups=160), MaxPool(2, 2, 1), conv(40)))
    images, threads = torch.rand(3, 3, 20, 18), torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        alone = torch.cat([run(network, image[None]) for image in images])
        torch.set_num_threads(3)
        assert run(network, images).equal(alone)
    finally:
        torch.set_num_threads(threads)
    assert run(network, images[:0]).shape == (0, 40, 10, 9)


def test_an_input_smaller_than_a_window_is_refused():
    network = chained(folded_network(conv(4), MaxPool(5, 1, 0), conv(4, padding=2)))
    with pytest.raises(ValueError, match="too small"):
        run(network, torch.ones(1, 3, 2, 9))


def test_nan_is_not_pooled_away():
    images = torch.ones(1, 3, 4, 4)
    images[0, 0, 0, 1] = torch.nan
    pooled = run(chained(folded_network(conv(4), MaxPool(2, 2, 1))), images)
    assert pooled[0, 0].isnan().tolist() == [[True, False], [False, False]]


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="the other tests run on AVX2 or less")
def test_with_avx2():
    program = "from tests.models.test_cpu_chains import *; [*map(test_each_kernel_at_each_width, (4, 13, 48, 65))]"
    subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, env=os.environ | {"ATEN_CPU_CAPABILITY": "avx2"}, check=True
    )
