import os
from pathlib import Path

import numpy as np
import pytest

from tests.cli.test_model_commands import ENCODER, IDS, MASK, TABLE, save_model


@pytest.fixture(autouse=True)
def files(relax_command):
    save_model("model.onnx", ENCODER)
    np.savez("inputs.npz", attention_mask=MASK, input_ids=IDS)


def test_other_commands_take_a_compiled_file(relax_command):
    assert relax_command("compile model.onnx --json").json()["bytes"] == os.path.getsize("model.rlx")
    imported = relax_command("inspect model.onnx --json").json()
    os.remove("model.onnx")
    assert "Loaded in" in relax_command("run model.rlx -i inputs.npz -o out.npz").out
    np.testing.assert_array_equal(np.load("out.npz")["states"], 2 * TABLE[IDS])
    assert relax_command("bench model.rlx -d seq=4 --runs 2 --json").json()["runs"] == 2
    saved = relax_command("inspect model.rlx --ir --json").json()
    assert (saved["inputs"], saved["outputs"]) == (imported["inputs"], imported["outputs"])
    assert saved["kernels"] and "run(" in saved["ir"]
    assert "--target does not apply" in relax_command("run model.rlx --target numpy").error()
    assert "compiled already" in relax_command("export model.rlx -o out").error()


def test_a_file_for_another_machine_can_be_inspected_but_not_run(relax_command):
    triple = "aarch64-unknown-freebsd"
    assert relax_command(f"compile model.onnx -t 'llvm -mtriple={triple}' -o far.rlx").status == 0
    assert f"({triple}, neon)" in relax_command("inspect far.rlx").out
    assert f"far.rlx cannot run here: this code is for {triple}" in relax_command("run far.rlx").error()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compile model.onnx -o model.onnx", "must end in .rlx"),
        ("compile model.onnx -o none/a.rlx", "there is no folder none"),
        ("run none.rlx", "none.rlx cannot be read"),
        ("inspect empty.rlx", "empty.rlx is damaged: it is cut short"),
        ("export model.onnx -o inputs.npz", "inputs.npz: File exists"),
        ("export model.onnx -o out --name 2fast", "cannot start a C name"),
    ],
)
def test_errors(relax_command, line, message):
    Path("empty.rlx").touch()
    assert message in relax_command(line).error()


def test_an_export_is_named_after_the_model(relax_command):
    os.rename("model.onnx", "7b-chat.onnx")
    written = relax_command("export 7b-chat.onnx -o out --json").json()["files"]
    assert {f"out/model_7b_chat.{ending}" for ending in ("h", "o", "weights")} <= set(written)
    header = Path("out/model_7b_chat.h").read_text()
    assert "inputs[1]  attention_mask: Tensor((batch_size, sequence_length), int64)" in header
