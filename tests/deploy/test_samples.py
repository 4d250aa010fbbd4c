"""Files that earlier releases wrote, which every later one must load and run.

Each holds `Dynamic` of `programs.py`, and as `main` its `encoder` with the weights below.
"""

import platform
import sys
from pathlib import Path

import numpy as np
import pytest

import relax
from relax.errors import BoundsError, DeviceError
from relax.testing import assert_close
from tests.deploy.programs import check_dynamic, encoded

SAMPLES = Path(__file__).with_name("samples")
TABLE, DENSE = (np.sin(np.arange(rows * width)).reshape(rows, width) for rows, width in [(7, 5), (5, 19)])


@pytest.mark.parametrize("machine", ["numpy", "x86_64", "aarch64"])
def test_version_1(machine, monkeypatch):
    monkeypatch.setenv("RELAX_NUM_THREADS", "2")
    path = SAMPLES / f"version1-{machine}.rlx"
    if machine != "numpy" and (machine, "linux") != (platform.machine(), sys.platform):
        with pytest.raises(DeviceError, match=f"this code is for {machine}-unknown-linux-gnu"):
            relax.load(path, verify=True)
        return
    model, ids = relax.load(path, verify=True), np.arange(6000).reshape(3, -1) % 7
    assert [(spec.name, spec.shape) for spec in model.outputs] == [("scores", ("batch", "length", 19))]
    assert_close(model(ids), encoded(ids, TABLE, DENSE))
    with pytest.raises(BoundsError, match="size 7"):
        model([[7]])
    check_dynamic(model.exe)
