"""The example for Dask on a local cluster, for `nox -s dask`."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import relax
from relax.testing import assert_close
from tests.deploy.programs import encoded, encoder, tokens

pytestmark = pytest.mark.slow


def test_batches_come_back_in_order_from_two_workers(tmp_path):
    relax.compile(encoder(), "llvm").save(tmp_path / "model.rlx")
    np.savez(tmp_path / "in.npz", ids=tokens(103, 9))
    example = Path(__file__).parents[2] / "examples" / "dask_inference.py"
    command = [sys.executable, example, "model.rlx", "in.npz", "out.npz", "--batch", "10"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=600)
    assert_close(np.load(tmp_path / "out.npz")["output0"], encoded(tokens(103, 9)))
