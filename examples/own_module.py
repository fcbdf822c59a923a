"""Write a module, and use the gradient checker to find the bug in an incorrect version."""

import numpy as np

from bprop.gradcheck import assert_gradients, check
from bprop.modules import Module, Param, State


class Snake(Module):
    """out = inp + sin²(frequency · inp)

    inp and out are (batch, size); frequency is (size,).
    """

    def __init__(self, size: int) -> None:
        self.frequency = Param(np.ones(size))

    def fprop(self, inp: State, out: State) -> None:
        out.x = inp.x + np.sin(self.frequency.x * inp.x) ** 2

    def bprop(self, inp: State, out: State) -> None:
        sine_term = out.dx * np.sin(2 * self.frequency.x * inp.x)
        inp.dx = out.dx + sine_term * self.frequency.x
        self.frequency.dx += (sine_term * inp.x).sum(axis=0)


class WrongSnake(Snake):
    """Omits the chain rule's factor `frequency`, a bug that its initial value of 1 would hide."""

    def bprop(self, inp: State, out: State) -> None:
        sine_term = out.dx * np.sin(2 * self.frequency.x * inp.x)
        inp.dx = out.dx + sine_term
        self.frequency.dx += (sine_term * inp.x).sum(axis=0)


x = np.random.default_rng(0).normal(size=(3, 4))
assert_gradients(Snake(4), x)
print("Snake:", check(Snake(4), x, rng=0).verdict)

report = check(WrongSnake(4), x, rng=0)
print("WrongSnake:", report.verdict)
print(report)
