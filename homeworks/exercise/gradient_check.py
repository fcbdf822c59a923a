"""Using the gradient checker to test whether a module's bprop is the derivative of its fprop."""

from dataclasses import replace

import numpy as np

from ... import gradcheck
from ...modules import Module, State
from .marks import format_hint
from .reference import ReferencePass
from .tester import ModuleTester


class InEvaluation(Module):
    """A wrapper that runs `inner` in evaluation mode, regardless of the mode of its inputs."""

    def __init__(self, inner: Module) -> None:
        self.inner = inner

    def fprop(self, *states: State) -> None:
        *inputs, out = states
        out.saved.states = [*(State(inp.x, rng=0) for inp in inputs), State()]
        self.inner.fprop(*out.saved.states)
        out.x = out.saved.states[-1].x

    def bprop(self, *states: State) -> None:
        *inputs, out = states
        out.saved.states[-1].dx = out.dx
        self.inner.bprop(*out.saved.states)
        for inp, inner_inp in zip(inputs, out.saved.states, strict=False):
            inp.dx = inner_inp.dx


def check_pass(tester: ModuleTester, reference: ReferencePass) -> gradcheck.Report:
    """Check the gradients at the values of `reference`. Findings use the question's state names."""
    tester.set_buffers(reference)
    tester.set_values(reference)
    module = tester.module if reference.training else InEvaluation(tester.module)
    inputs = [reference.values[name] for name in tester.question.input_names]
    # The checker does not perturb integer arrays, so ids are passed with an integer dtype.
    report = gradcheck.check(module, *(x if np.any(x % 1) else x.astype(int) for x in inputs))

    names: dict[int | str, str] = dict(enumerate(tester.question.input_names))
    name_by_state = {state: name for name, state in tester.states.items()}
    names |= {path: name_by_state[param] for path, param in module.named_params().items()}
    findings = (
        replace(finding, argument=names.get(finding.argument, finding.argument))
        for finding in report.findings
    )
    return replace(report, findings=tuple(findings))


def collect_checker_hints(tester: ModuleTester, reference: ReferencePass) -> dict[str, str]:
    """Return a hint for each gradient part that does not pass the checker on `reference`."""
    report = check_pass(tester, reference)
    parts = tester.question.gradient_parts
    if report.verdict == "inconclusive":
        return dict.fromkeys(parts, f"The checker is inconclusive: {format_hint(report.reason)}")
    hints: dict[str, str] = {}
    for finding in report.findings:
        part = tester.question.part_by_state.get(str(finding.argument), parts[-1])
        hints.setdefault(part, f"The checker reports: {format_hint(finding.hint)}")
    return hints
