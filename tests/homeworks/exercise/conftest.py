import pytest

from bprop.homeworks.exercise import blank_file

# One answer per blank, in order. NNLayer stores its hidden state in out.saved, NN2Layer on self.
ANSWERS = """\
energy.x = 0.5 * np.sum((inp.x - target.x) ** 2, axis=1, keepdims=True)

inp.dx = energy.dx * (inp.x - target.x)
target.dx = energy.dx * (target.x - inp.x)

out.x = inp.x @ self.weight.x.T

inp.dx = out.dx @ self.weight.x
self.weight.dx += out.dx.T @ inp.x

out.x = np.tanh(inp.x + self.bias.x)

local = out.dx * (1 - out.x**2)
inp.dx = local
self.bias.dx += local.sum(axis=0)

self.linear = Linear(n_in, n_out, rng)
self.tanh = Tanh(n_out)

out.saved.hidden = State()
self.linear.fprop(inp, out.saved.hidden)
self.tanh.fprop(out.saved.hidden, out)

self.tanh.bprop(out.saved.hidden, out)
self.linear.bprop(inp, out.saved.hidden)

rng = np.random.default_rng(rng)
self.first = NNLayer(n_in, n_hidden, rng)
self.second = NNLayer(n_hidden, n_out, rng)
self.hidden = State()

self.first.fprop(inp, self.hidden)
self.second.fprop(self.hidden, out)

self.second.bprop(self.hidden, out)
self.first.bprop(inp, self.hidden)

out.x = 1 / (1 + np.exp(-self.gain * (inp.x + self.bias.x)))

inp.dx = self.gain * out.x * (1 - out.x) * out.dx
self.bias.dx += inp.dx.sum(axis=0)

shifted = logits.x - logits.x.max(axis=1, keepdims=True)
self.log_p = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
self.p = np.exp(self.log_p)
energy.x = -np.sum(target.x * self.log_p, axis=1, keepdims=True)

logits.dx = energy.dx * (self.p * target.x.sum(axis=1, keepdims=True) - target.x)
target.dx = -energy.dx * self.log_p"""


def _indent_body(code):
    return code.replace("\n", "\n        ")


@pytest.fixture
def submit(tmp_path):
    """A function that writes a correct submission, with `edits` applied and `suffix` added."""

    def write_submission(edits=None, *, suffix="", name="modules.py"):
        first, *rest = blank_file().split("  raise NotImplementedError")
        pairs = zip(ANSWERS.split("\n\n"), rest, strict=True)
        text = first + "".join(
            f"  {_indent_body(answer)}{remainder}" for answer, remainder in pairs
        )
        for old, new in (edits or {}).items():
            assert text.count(_indent_body(old)) == 1, old
            text = text.replace(_indent_body(old), _indent_body(new))
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + suffix, encoding="utf-8")
        return path

    return write_submission
