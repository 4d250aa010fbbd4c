"""A newcomer's slips get an error that says what to do."""

import onnx.parser
import pytest

import relax
from relax.errors import InputError
from tests.deploy.programs import encoder, tokens


def test_a_misspelt_option_is_not_ignored():
    with pytest.raises(InputError, match=r"no option 'targte'.*did you mean 'target'"):
        relax.compile(encoder(), targte="numpy")
    proto = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 18]> g (float[n] x) => (float[n] y) { y = Relu(x) }'
    )
    with pytest.raises(InputError, match=r"did you mean 'shape_dict'\? Its importer takes: shape_dict"):
        relax.compile(proto, shape_dic={"x": [3]})


def test_a_dict_of_inputs_belongs_to_run():
    with pytest.raises(InputError, match=r"model\.run"):
        relax.compile(encoder(), "numpy")({"ids": tokens(1, 2)})
