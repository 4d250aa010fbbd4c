import runpy
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

DEMO = Path(__file__).parents[2] / "examples" / "demo.py"


def test_demo_pairs_each_sentence_with_the_other_on_its_subject(capsys):
    demo = runpy.run_path(str(DEMO))
    demo["main"]([])
    lines = capsys.readouterr().out.splitlines()
    sentences = demo["SENTENCES"]
    for index, sentence in enumerate(sentences):
        assert lines[lines.index(sentence) + 1].endswith(sentences[index ^ 1])
