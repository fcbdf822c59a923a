"""Choose a hidden size and a learning rate for spambase on validation rows, on all cores."""

from bprop.datasets import load_spambase
from bprop.machines import Chain, Classifier, Log, Standardise
from bprop.modules import NN2Layer
from bprop.trainers import SGD, Trainer, best, sweep

spam = load_spambase()


def compute_validation_error(hidden: int, lr: float, seed: int) -> float:
    machine = Classifier(NN2Layer(57, hidden, 2, rng=seed), encoder=Chain(Log(0.1), Standardise()))
    trainer = Trainer(machine, SGD(lr), batch_size=32, rng=seed)
    return trainer.fit(spam.x, spam.labels, epochs=5, validation=0.25).validation_error[-1]


trials = sweep(compute_validation_error, {"hidden": [2, 20], "lr": [0.001, 0.1]}, seeds=3)
for trial in trials:
    print(f"{trial.settings}: {trial.mean():.1%} ± {trial.spread():.1%}")
print("best:", best(trials).settings)
