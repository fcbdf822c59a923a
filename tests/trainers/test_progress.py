import os
import subprocess
import sys

import pytest

CODE = """
import sys, time
from bprop.machines import Regressor
from bprop.modules import Bias
from bprop.trainers import Trainer

trainer = Trainer(Regressor(Bias(1)), engine="numpy", progress=sys.argv[1] == "True")
trainer.fit([[0]], [1], epochs=3, callbacks=lambda *_: time.sleep(0.3))
"""


@pytest.mark.parametrize(("is_terminal", "enabled"), [(True, True), (True, False), (False, True)])
def test_progress_bar_requires_terminal_and_enabled_flag(is_terminal, enabled):
    reader, writer = pytest.importorskip("pty").openpty() if is_terminal else os.pipe()
    process = subprocess.run(
        [sys.executable, "-c", CODE, str(enabled)],
        stdout=subprocess.PIPE,
        stderr=writer,
        env=os.environ | {"TERM": "xterm", "COLUMNS": "120"},
    )
    os.write(writer, b"end")
    output = b""
    while not output.endswith(b"end"):
        output += os.read(reader, 1 << 16)
    os.close(reader)
    os.close(writer)

    assert (process.returncode, process.stdout) == (0, b"")
    assert b"epoch 3/3" in output if is_terminal and enabled else output == b"end"
