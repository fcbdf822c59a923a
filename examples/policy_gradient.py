"""Train a policy to balance a pole on a cart with REINFORCE, in a custom training loop.

The policy gradient is that of -advantage · log p(action). That is `SoftmaxCE`, with the action
that was taken as the label, and its advantage as the row's weight.
"""

import numpy as np

from bprop.machines import Classifier
from bprop.modules import Bias, Linear, NNLayer, Sequential, SoftmaxCE
from bprop.trainers import Adam, Trainer

N_CARTS, N_STEPS, N_ITERATIONS, DISCOUNT = 32, 200, 40, 0.98
rng = np.random.default_rng(0)


def simulate_step(carts: np.ndarray, pushes_right: np.ndarray) -> np.ndarray:
    """Return each cart's (position, velocity, angle, angular velocity) after 20 ms at 10 N.

    A cart weighs 1 kg. Its pole weighs 0.1 kg, and is 1 m long.
    """
    _, velocity, angle, angular_velocity = carts.T
    sin, cos = np.sin(angle), np.cos(angle)
    push = (np.where(pushes_right, 10, -10) + 0.05 * angular_velocity**2 * sin) / 1.1
    angular_acceleration = (9.8 * sin - cos * push) / (2 / 3 - 0.05 * cos**2 / 1.1)
    acceleration = push - 0.05 * angular_acceleration * cos / 1.1
    derivatives = np.column_stack([velocity, acceleration, angular_velocity, angular_acceleration])
    return carts + 0.02 * derivatives


def run_episodes(policy: Classifier) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the observation, the action and whether the pole was up, for each step and cart."""
    carts = rng.uniform(-0.05, 0.05, (N_CARTS, 4))
    is_up = np.ones(N_CARTS, bool)
    trajectory = []
    for _ in range(N_STEPS):
        pushes_right = rng.random(N_CARTS) < policy.predict_proba(carts)[:, 1]
        trajectory.append((carts, pushes_right, is_up))
        carts = np.where(is_up[:, None], simulate_step(carts, pushes_right), carts)
        is_up = is_up & (np.abs(carts[:, 0]) < 2.4) & (np.abs(carts[:, 2]) < 0.21)
    observations, actions, was_up = map(np.array, zip(*trajectory, strict=True))
    return observations, actions, was_up


def compute_advantages(was_up: np.ndarray) -> np.ndarray:
    """Return each cart's discounted return at each step, minus the mean of the running carts."""
    remaining_steps = was_up[::-1].cumsum(axis=0)[::-1]
    returns = 1 - DISCOUNT**remaining_steps
    baseline = returns.sum(axis=1, keepdims=True) / np.maximum(was_up.sum(axis=1, keepdims=True), 1)
    return np.where(was_up, returns - baseline, 0)


net = Sequential(NNLayer(4, 16, rng), Linear(16, 2, rng), Bias(2))
policy = Classifier(net, SoftmaxCE(), classes=[False, True])
trainer = Trainer(policy, Adam(lr=0.03), rng=rng)

for iteration in range(N_ITERATIONS + 1):
    observations, actions, was_up = run_episodes(policy)
    if iteration % 5 == 0:
        mean_length = was_up.sum() / N_CARTS
        print(f"iteration {iteration}: the pole stays up for {mean_length:.0f} of {N_STEPS} steps")
    advantages = compute_advantages(was_up)
    trainer.step(observations.reshape(-1, 4), actions.ravel(), sample_weight=advantages.ravel())
