"""LeNet-5 on the 14 by 14 digits of the digits homework.

The layers are those of LeCun, Bottou, Bengio and Haffner (1998), with a softmax in place of their
RBF outputs. Set BPROP_DATA to a data directory, or let the digits be downloaded.
"""

import numpy as np

from bprop.datasets import load_digits
from bprop.machines import Classifier
from bprop.modules import (
    Bias,
    Conv2D,
    Flatten,
    Linear,
    Sequential,
    SoftmaxCE,
    StdSigmoid,
    Subsample,
)
from bprop.trainers import Adam, Cosine, Trainer

# Each of the second convolution's 16 maps connects to a subset of the 6 inputs, to break symmetry.
INPUT_OFFSETS = [(0, 1, 2)] * 6 + [(0, 1, 2, 3)] * 6 + [(0, 1, 3, 4)] * 3 + [(0, 1, 2, 3, 4, 5)]
CONNECTION_TABLE = [
    ((out + offset) % 6, out) for out, offsets in enumerate(INPUT_OFFSETS) for offset in offsets
]
EPOCHS = 20


def build_lenet5(rng: np.random.Generator) -> Sequential:
    activation = StdSigmoid()
    return Sequential(
        *(Conv2D(1, 6, 5, padding=3, rng=rng), activation),  # 6 maps of 16 by 16
        *(Subsample(6), activation),  # 8 by 8
        *(Conv2D(6, 16, 5, table=CONNECTION_TABLE, rng=rng), activation),  # 16 maps of 4 by 4
        *(Subsample(16), activation),  # 2 by 2
        *(Conv2D(16, 120, 2, rng=rng), activation, Flatten()),
        *(Linear(120, 84, rng), Bias(84), activation),
        *(Linear(84, 10, rng), Bias(10)),
    )


def main() -> None:
    digits = load_digits()
    train, test = (split.x.reshape(-1, 1, 14, 14) for split in (digits.train, digits.test))

    machine = Classifier(build_lenet5(np.random.default_rng(0)), SoftmaxCE(), dtype=np.float32)
    trainer = Trainer(machine, Adam(lr=Cosine(0.003, EPOCHS)), batch_size=32, rng=0)
    trainer.fit(train, digits.train.labels, epochs=EPOCHS)

    print(f"training error {machine.evaluate(train, digits.train.labels).error_rate:.2%}")
    print(f"test error {machine.evaluate(test, digits.test.labels).error_rate:.2%}")


if __name__ == "__main__":
    main()
