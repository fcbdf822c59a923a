"""Train a Siamese network to predict whether two irises belong to the same species.

One tower is used twice, so both inputs share its weights, and their gradients are summed.
"""

import numpy as np

from bprop.datasets import load_iris
from bprop.machines import Classifier, Standardise
from bprop.modules import Bias, BinaryCE, Euclidean, Linear, NNLayer, Parallel, Sequential
from bprop.trainers import Adam, Trainer, holdout

rng = np.random.default_rng(0)
iris = load_iris()


def sample_pairs(rows: np.ndarray, count: int) -> tuple[tuple[np.ndarray, np.ndarray], np.ndarray]:
    left, right = rng.choice(rows, (2, count))
    return (iris.x[left], iris.x[right]), iris.labels[left] != iris.labels[right]


# The flowers are split before they are paired, so that no test flower is seen in training.
train, test = holdout(len(iris.x), 1 / 3, rng, iris.labels)

tower = Sequential(NNLayer(4, 8, rng), Linear(8, 2, rng))
distance = Parallel(tower, tower, join=Euclidean())
net = Sequential(distance, Bias(1))  # the logit of "different" is the distance minus a threshold

machine = Classifier(net, BinaryCE(), encoder=Standardise())
Trainer(machine, Adam(lr=0.01), rng=rng).fit(*sample_pairs(train, 1000), epochs=20)
print(f"test error {machine.evaluate(*sample_pairs(test, 1000)).error_rate:.2%}")
