"""Time LeNet-5 in `Trainer.fit` and in PyTorch, with float32, SGD and random images.

Both start from the same weights and take the same steps, so their losses must agree. PyTorch's time
is the better of one thread and all threads, and bprop's includes tracing. The exit status is 1 if
bprop is slower in any row. Run it on an idle machine, because contention slows threaded code.
"""

import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from bprop import modules
from bprop.machines import Classifier
from bprop.modules import Bias, Conv2D, Flatten, Linear, MaxPool2D, Sequential, SoftmaxCE, Subsample
from bprop.trainers import SGD, Trainer

LR, N_ROWS, REPEATS = 0.01, 640, 3
EPOCHS = {1: 2, 32: 30}  # the epoch count for each batch size


def build_lenet5(image_size: int, style: str) -> Sequential:
    """The maps are fully connected, because PyTorch has no connection tables."""
    rng = np.random.default_rng(0)
    activation = modules.StdSigmoid() if style == "Lush" else modules.ReLU()
    padding, last_kernel_size = {14: (3, 2), 32: (0, 5)}[image_size]

    def make_pooling_layers(n_maps: int) -> list[modules.Module]:
        return [Subsample(n_maps), activation] if style == "Lush" else [MaxPool2D()]

    return Sequential(
        *(Conv2D(1, 6, 5, padding=padding, rng=rng), activation, *make_pooling_layers(6)),
        *(Conv2D(6, 16, 5, rng=rng), activation, *make_pooling_layers(16)),
        *(Conv2D(16, 120, last_kernel_size, rng=rng), activation, Flatten()),
        *(Linear(120, 84, rng), Bias(84), activation, Linear(84, 10, rng), Bias(10)),
    )


class TorchLayer(nn.Module):
    """The PyTorch equivalent of a bprop layer, with a copy of its weights."""

    def __init__(self, layer: modules.Module) -> None:
        super().__init__()
        copies = [nn.Parameter(torch.tensor(p.x, dtype=torch.float32)) for p in layer.params()]
        self.weights = nn.ParameterList(copies)
        weight, bias = [*copies, None, None][:2]
        self.forward = {
            Conv2D: lambda x: functional.conv2d(x, weight, bias, padding=layer.padding),
            Subsample: lambda x: torch.addcmul(
                bias[:, None, None],
                weight[:, None, None],
                functional.avg_pool2d(x, 2, divisor_override=1),
            ),
            MaxPool2D: lambda x: functional.max_pool2d(x, 2),
            modules.StdSigmoid: lambda x: 1.7159 * torch.tanh(2 / 3 * x),
            modules.ReLU: torch.relu,
            Flatten: lambda x: x.flatten(1),
            Linear: lambda x: functional.linear(x, weight),
            Bias: lambda x: x + weight,
        }[type(layer)]


def prepare_pytorch(
    net: Sequential, x: np.ndarray, y: np.ndarray, batch_size: int
) -> Callable[[], list]:
    layers = [TorchLayer(layer) for layer in net.layers]
    forwards = [layer.forward for layer in layers]  # bypasses the hook dispatch of nn.Module
    optimiser = torch.optim.SGD(nn.ModuleList(layers).parameters(), lr=LR)
    batches = list(
        zip(torch.tensor(x).split(batch_size), torch.tensor(y).split(batch_size), strict=True)
    )

    def train_epoch() -> float:
        total_loss = 0.0
        for out, labels in batches:
            optimiser.zero_grad()
            for forward in forwards:
                out = forward(out)
            loss = functional.cross_entropy(out, labels)
            loss.backward()
            optimiser.step()
            total_loss += loss.item()
        return total_loss / len(batches)

    return lambda: [train_epoch() for _ in range(EPOCHS[batch_size])]


def time_fit(fit: Callable[[], object], thread_count: int | None = None) -> float:
    if thread_count:
        torch.set_num_threads(thread_count)
    start = time.perf_counter()
    fit()
    return time.perf_counter() - start


def compare_libraries(image_size: int, style: str, batch_size: int, cpu_count: int) -> float:
    """Print one row of the table, and return bprop's speed-up over PyTorch."""
    rng, steps = np.random.default_rng(0), EPOCHS[batch_size] * N_ROWS // batch_size
    x, y = rng.random((N_ROWS, 1, image_size, image_size), np.float32), np.arange(N_ROWS) % 10
    net = build_lenet5(image_size, style)
    fit_pytorch = prepare_pytorch(net, x, y, batch_size)
    machine = Classifier(net, SoftmaxCE(), dtype=np.float32)
    trainer = Trainer(machine, SGD(LR), batch_size=batch_size, shuffle=False, progress=False)
    fit_bprop = partial(trainer.fit, x, y, epochs=EPOCHS[batch_size])
    np.testing.assert_allclose(fit_bprop().train_loss[0], fit_pytorch()[0], rtol=1e-3)

    # Interleave the runs, so that background load affects both libraries equally.
    runs = [(fit_bprop, None), *((fit_pytorch, thread_count) for thread_count in {1, cpu_count})]
    times = [[time_fit(*run) for run in runs] for _ in range(REPEATS)]
    bprop_time, *pytorch_times = np.min(times, axis=0) / steps * 1e6
    ratio, engine = min(pytorch_times) / bprop_time, trainer.history.engine
    print(
        f"| {image_size}×{image_size}, {style} | {batch_size} | {bprop_time:.0f} ({engine}) "
        f"| {min(pytorch_times):.0f} | {ratio:.2f} |"
    )
    return ratio


def main() -> int:
    print("| LeNet-5 | batch | bprop, µs a step | PyTorch | speed-up |\n" + "| --- " * 5 + "|")
    cpu_count = torch.get_num_threads()
    networks = (14, "Lush"), (32, "Lush"), (32, "ReLU and max")
    ratios = [
        compare_libraries(image_size, style, batch_size, cpu_count)
        for image_size, style in networks
        for batch_size in EPOCHS
    ]
    return int(min(ratios) < 1)


if __name__ == "__main__":
    sys.exit(main())
