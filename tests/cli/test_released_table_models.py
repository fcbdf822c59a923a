"""format1/ contains two models trained by version 0.1.0, and their predictions for rows.csv."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from bprop.cli.main import main
from bprop.machines import load

FIXTURE_DIRECTORY = Path(__file__).parent / "format1"


@pytest.mark.parametrize(
    ("name", "options"), [("classifier", ["--probabilities"]), ("regressor", [])]
)
def test_version_1_model_reproduces_its_predictions(name, options, capsys):
    assert (
        main(
            [
                "predict",
                f"{FIXTURE_DIRECTORY / name}.npz",
                str(FIXTURE_DIRECTORY / "rows.csv"),
                *options,
            ]
        )
        == 0
    )
    output = capsys.readouterr()
    expected = pd.read_csv(FIXTURE_DIRECTORY / f"{name}.csv")
    pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(output.out)), expected, rtol=1e-5)
    assert "'Lima'" in output.err


def test_version_1_model_accepts_parsed_rows_and_lists():
    machine = load(FIXTURE_DIRECTORY / "regressor.npz")
    cells = ["50.5", "Oslo", "1", "1200.5", "02134"]
    table = {name: [cell] for name, cell in zip(machine.encoder.names, cells, strict=True)}
    for rows in machine.encoder.parse(table), [cells]:
        np.testing.assert_allclose(machine.predict(rows), [2146.9254], rtol=1e-6)
