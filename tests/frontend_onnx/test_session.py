"""`InferenceSession` and `replace_onnxruntime`, against ONNX Runtime itself."""

import json
import pickle
import queue
import subprocess
import sys
import types
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import relax
from relax.errors import InputError, RelaxError, ShapeError
from relax.frontend import onnx as ours

THEIRS = onnxruntime.InferenceSession
rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def parse(text, header="", **weights):
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 18, "ai.onnx.ml": 3] {header}>' + text
    )
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in weights.items())
    return model.SerializeToString()


def agree(found, wanted):
    for a, b in zip(found, wanted, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5, strict=True)


MODEL = parse(
    """g (float[n, 3, ?] x, float[1] w, optional(float[2]) q) => (float[m, k, ?] y, z, bool has) {
        y = Add(x, w) z = Neg(x) has = OptionalHasElement(q) }""",
    ', metadata_props: ["alphabet": "αβ"], producer_name: "p"',
    w=np.float32([5]),
)
X = normal(2, 3, 4)


@pytest.fixture(scope="module")
def sessions():
    return ours.InferenceSession(MODEL), THEIRS(MODEL)


def test_a_model_is_described_in_the_same_words(sessions):
    def described(session):
        lists = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
        meta = session.get_modelmeta()
        facts = [getattr(meta, name) for name in vars(sessions[0].get_modelmeta())]
        providers = session.get_providers(), session.get_provider_options()
        return (
            [[(a.name, a.type, a.shape) for a in part] for part in lists],
            facts,
            providers,
            session._model_path,
        )

    assert described(sessions[0]) == described(sessions[1])


@pytest.mark.parametrize(
    ("names", "feed"),
    [
        (None, {"x": X}),
        ([], {"x": X.tolist(), "q": normal(2)}),
        (["z", "y"], {"x": X[:, :, ::2], "w": np.float32([7])}),
        (["y"], {"x": onnxruntime.OrtValue.ortvalue_from_numpy(X)}),
    ],
)
def test_it_gives_the_same_results(sessions, names, feed):
    agree(*(session.run(names, feed) for session in sessions))


@pytest.mark.parametrize(
    "call",
    [
        lambda make: make(MODEL).run(["no"], {"x": X}),
        lambda make: make(MODEL).run(None, {}),
        lambda make: make(MODEL).run(None, {"x": X, "k": X}),
        lambda make: make(MODEL).run(None, {"x": X.astype("float64")}),
        lambda make: make(MODEL).run(None, {"x": X[0]}),
        lambda make: make(MODEL).run(None, {"x": X[:, :2]}),
        lambda make: make("no such file.onnx"),
        lambda make: make(b"not a model"),
        lambda make: make(3),
        lambda make: make(parse("g (float[n] x, int64[1] i) => (y) { y = Gather(x, i) }")).run(
            None, {"x": normal(2), "i": [5]}
        ),
        lambda make: make(parse("g (float[n] a, float[n] b) => (y) { y = Add(a, b) }")).run(
            None, {"a": normal(2), "b": normal(3)}
        ),
    ],
)
def test_it_raises_what_their_callers_catch(call):
    with pytest.raises(Exception) as wanted:
        call(THEIRS)
    with pytest.raises(wanted.type) as found:
        call(ours.InferenceSession)
    assert isinstance(pickle.loads(pickle.dumps(found.value)), RelaxError)


ATTENTION = """g (float[batch, sequence, 4] x, float[batch, sequence, 4] memory) => (y) {
    t = Transpose<perm=[0, 2, 1]>(memory) s = MatMul(x, t) p = Softmax(s) y = MatMul(p, memory) }"""
MERGED = """g (float[batch, 4] x, float[batch, past, 4] cache, bool[1] use) => (y) {
    y = If(use) <then_branch = a () => (u) { axes = Constant<value=int64[1] {1}>()
        s = ReduceSum<keepdims=0>(cache, axes) u = Add(s, x) }, else_branch = b () => (v) { v = Neg(x) }> }"""
SQUEEZES = "g (float[a, b, c, d] x) => (y) { s = Squeeze(x) y = Softmax<axis=0>(s) }"


@pytest.mark.parametrize(
    ("text", "calls", "versions"),
    [
        (
            ATTENTION,
            [[(1, 3, 4), (1, 3, 4)], [(1, 1, 4), (1, 6, 4)], [(2, 5, 4), (2, 7, 4)], [(2, 1, 4), (1, 2, 4)]],
            2,
        ),
        (MERGED, [[(2, 4), (0, 0, 4), False], [(2, 4), (2, 3, 4), True], [(3, 4), (1, 1, 4), False]], 1),
        ("g (float[] x) => (y) { y = Softmax(x) }", [[(3,)], [(2, 5)], [(4, 2)]], 2),
        (SQUEEZES, [[(2, 2, 3, 2)], [(1, 3, 1, 2)], [(1, 3, 1, 2)]], 1),
    ],
    ids=["one name for two lengths", "dummy inputs", "no rank", "a rank that changes"],
)
def test_declared_sizes_are_only_hints(text, calls, versions):
    session, reference = ours.InferenceSession(parse(text)), THEIRS(parse(text))
    for shapes in calls:
        values = [np.array([shape]) if isinstance(shape, bool) else normal(*shape) for shape in shapes]
        feed = dict(zip((arg.name for arg in session.get_inputs()), values))
        agree(session.run(None, feed), reference.run(None, feed))
    assert len(session._versions._models) == versions


def test_a_squeeze_without_axes_follows_the_sizes():
    model = parse("g (float[a, 1, b] x) => (y) { s = Squeeze(x) y = Neg(s) }")
    compiled = relax.compile(model)
    for shape in ((1, 1, 3), (2, 1, 1), (1, 1, 1), (2, 1, 0)):
        agree(compiled.run(feed := {"x": normal(*shape)}), THEIRS(model).run(None, feed))


def test_compile_takes_outputs_and_initialisers():
    model = parse(
        "g (float[2] x) => (y) { h = Mul(x, w) y = Add(h, b) }",
        ', metadata_props: ["a": "b"]',
        w=np.float32([2, 3]),
        b=np.float32(1),
    )
    compiled = relax.compile(model, outputs=["h", "y"], overridable=["w"], initializers={"b": np.float32(10)})
    x = np.float32([1, 1])
    assert (compiled.metadata, np.array(compiled(x)).tolist()) == ({"a": "b"}, [[2, 3], [12, 13]])
    assert compiled(x, w=np.float32([4, 5]))[1].tolist() == [14, 15]
    with pytest.raises(ShapeError, match="'w'"):
        compiled(x, w=np.float32([4]))
    for options in (
        {"outputs": ["hh"]},
        {"outputs": "h"},
        {"overridable": ["x"]},
        {"initializers": {"w": 1.0}},
    ):
        with pytest.raises(InputError):
            relax.compile(model, **options)


@pytest.mark.parametrize("library", [ours, onnxruntime])
def test_binding_and_values(sessions, library):
    session, wanted = sessions[0], sessions[1].run(["y", "z"], {"x": X})
    agree(
        [
            v.numpy()
            for v in session.run_with_ort_values(["y", "z"], {"x": library.OrtValue.ortvalue_from_numpy(X)})
        ],
        wanted,
    )
    binding, z = session.io_binding(), np.zeros_like(X)
    y = library.OrtValue.ortvalue_from_shape_and_type(X.shape, np.float32)
    binding.bind_input("x", "cpu", 0, np.float32, X.shape, X.ctypes.data)
    binding.bind_output("z", "cpu", 0, onnx.TensorProto.FLOAT, z.shape, z.ctypes.data)
    binding.bind_output("has")
    binding.bind_ortvalue_output("y", y)
    session.run_with_iobinding(binding)
    agree([y.numpy(), z], wanted)
    assert [value.shape() for value in binding.get_outputs()] == [[2, 3, 4], [], [2, 3, 4]]
    binding.bind_cpu_input("x", X[:1])
    with pytest.raises(ShapeError, match="is bound to"):
        session.run_with_iobinding(binding)


ENDLESS = """g (float x) => (y) { go = Constant<value=bool {1}>()
    y = Loop("", go, x) <body = b (int64 i, bool c, float a) => (bool d, float n) {
        n = Add(a, a) d = Equal(n, n) }> }"""


@pytest.mark.parametrize("library", [ours, onnxruntime])
def test_terminate_stops_only_the_calls_with_those_options(library):
    session, answers = ours.InferenceSession(parse(ENDLESS)), queue.Queue()
    options = [library.RunOptions(), library.RunOptions()]
    for index, each in enumerate(options):
        session.run_async(None, {"x": np.array(0, "f")}, lambda *answer: answers.put(answer), index, each)
    session.run_async(None, {"x": np.array(np.nan, "f")}, lambda *answer: answers.put(answer), "ends")
    assert answers.get(timeout=20)[1:] == ("ends", "")
    for index, each in enumerate(options):
        assert answers.empty()
        each.terminate = True
        _, which, error = answers.get(timeout=20)
        assert which == index and "terminate flag" in error


def test_session_options(tmp_path):
    options = ours.SessionOptions(intra_op_num_threads=3, enable_profiling=True)
    options.optimized_model_filepath, options.profile_file_prefix = (
        str(tmp_path / "o.onnx"),
        str(tmp_path / "p"),
    )
    options.add_initializer("w", ours.OrtValue.ortvalue_from_numpy(np.float32([9])))
    options.add_free_dimension_override_by_name("n", 2)
    with pytest.warns(UserWarning, match="'TensorrtExecutionProvider' is not in available"):
        session = ours.InferenceSession(
            MODEL, options, [("TensorrtExecutionProvider", {}), "CPUExecutionProvider"]
        )
    agree(session.run(["y"], {"x": X}), [X + 9])
    assert (session._versions._first.vm.runner.threads, session.get_inputs()[0].shape) == (3, [2, 3, None])
    assert [event["name"] for event in json.loads(Path(session.end_profiling()).read_text())] == ["model_run"]
    agree(THEIRS(tmp_path / "o.onnx").run(["y"], {"x": X}), [X + 5])


def test_replacing_reaches_imported_names_and_ends_with_its_block(monkeypatch):
    library = types.ModuleType("library")
    library.InferenceSession, library.IOBinding = THEIRS, onnxruntime.IOBinding
    monkeypatch.setitem(sys.modules, "library", library)
    with ours.replace_onnxruntime(threads=1):
        options = onnxruntime.SessionOptions()
        options.add_initializer("w", value := onnxruntime.OrtValue.ortvalue_from_numpy(np.float32([9])))
        session = library.InferenceSession(MODEL, options, providers=onnxruntime.get_available_providers())
        assert isinstance(session, onnxruntime.InferenceSession) and isinstance(
            session, ours.InferenceSession
        )
        binding = library.IOBinding(session)
        binding.bind_cpu_input("x", X)
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        agree(binding.copy_outputs_to_cpu(), [X + value.numpy()])
    assert library.InferenceSession is onnxruntime.InferenceSession is THEIRS


def test_what_cannot_be_imported_is_left_to_onnx_runtime_with_one_warning():
    model = parse("g (string[1] a, string[1] b) => (y) { y = Concat<axis=0>(a, b) }")
    normalising = parse("g (string[1] a) => (y) { y = StringNormalizer(a) }")
    with ours.replace_onnxruntime(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        session = onnxruntime.InferenceSession(model)
        feed = {"a": np.array(["x"], object), "b": np.array(["y"], object)}
        assert [session.run(None, feed)[0].tolist() for _ in range(2)] == [["x", "y"]] * 2
        assert (session._model_bytes, len(caught)) == (model, 1)
        assert type(onnxruntime.IOBinding(session)).__module__.startswith("onnxruntime")
        onnxruntime.InferenceSession(normalising, providers=["CPUExecutionProvider"])
        assert "StringNormalizer" in str(caught[-1].message)
        with pytest.raises(onnxruntime.capi.onnxruntime_pybind11_state.InvalidProtobuf):
            onnxruntime.InferenceSession(b"not a model")


def test_a_session_starts_from_the_cache_without_onnx(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(MODEL)
    program = f"""import sys
from relax.frontend.onnx import InferenceSession
print(InferenceSession({str(path)!r}).get_modelmeta().producer_name, "onnx" in sys.modules)"""
    runs = [subprocess.check_output([sys.executable, "-c", program], text=True) for _ in range(2)]
    assert runs[1] == "p False\n"


def test_a_state_goes_along_to_another_version():
    model = parse("""g (float[n] x, float[n] z, float[p] past) => (float y, float[q] present) {
        present = Concat<axis=0>(past, x, z) y = ReduceSum<keepdims=0>(present) }""")
    session = ours.InferenceSession(model, state={"past": "present"})
    feeds = [{"x": np.ones(1, "float32"), "z": np.ones(size, "float32")} for size in (1, 1, 2, 1, 2)]
    assert [session.run(None, feed)[0] for feed in feeds] == [2, 4, 7, 9, 12]


def test_an_overridden_initialiser_may_have_any_declared_shape():
    model = parse("g (float[n] x, float[k] w) => (y) { y = Mul(x, w) }", w=normal(2))
    session, reference = ours.InferenceSession(model), THEIRS(model)
    for feed in ({"x": normal(3), "w": normal(3)}, {"x": normal(2), "w": normal(1)}, {"x": normal(2)}):
        agree(session.run(None, feed), reference.run(None, feed))


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_session_outlives_its_file(tmp_path, is_replaced):
    text = "g (float[n] a, float[n] b) => (y) { y = %s(a, b) }"
    (path := tmp_path / "model.onnx").write_bytes(parse(text % "Add"))
    session = ours.InferenceSession(path)
    if is_replaced:
        with relax.runtime.replacing(path) as file:
            file.write(parse(text % "Mul"))
    elif sys.platform != "win32":  # where an open file keeps its name
        path.unlink()
    a, b = normal(3), normal(1)  # these need another version
    agree(session.run(None, {"a": a, "b": b}), [a + b])


def test_a_fault_in_the_compiler_leaves_the_model_to_onnx_runtime(monkeypatch):
    monkeypatch.setattr(relax, "compile", lambda *args, **keywords: [][0])
    with ours.replace_onnxruntime(), pytest.warns(UserWarning, match="leaves a model"):
        session = onnxruntime.InferenceSession(MODEL)
    agree(session.run(["z"], {"x": X}), [-X])


def test_a_bound_output_shows_later_runs():
    with ours.replace_onnxruntime():
        session = onnxruntime.InferenceSession(MODEL)
        binding = session.io_binding()
        assert isinstance(binding, onnxruntime.IOBinding)
    y, z = np.zeros_like(X), np.zeros_like(X)
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    binding.bind_ortvalue_output("z", onnxruntime.OrtValue.ortvalue_from_numpy(z))
    binding.bind_cpu_input("x", X)
    session.run_with_iobinding(binding)
    values = binding.get_outputs()
    binding.bind_cpu_input("x", 2 * X)
    session.run_with_iobinding(binding)
    agree([value.numpy() for value in values], [2 * X + 5, -2 * X])


def test_output_names_may_be_any_iterable(sessions):
    for names in (iter(["z", "y"]), np.array(["z", "y"])):
        agree(sessions[0].run(names, {"x": X}), [-X, X + 5])


def test_the_attributes_that_libraries_read(sessions):
    def read(session):
        names = [entry.name for entry in (*session._inputs_meta, *session._outputs_meta)]
        return names, session._model_meta.producer_name, session._providers[-1]

    assert read(sessions[0]) == read(sessions[1])


def test_tensors_in_onnx_runtimes_own_options_are_used(tmp_path):
    value = onnxruntime.OrtValue.ortvalue_from_numpy(np.int64([7, 9]))
    model = parse("g (int64[2] x, int64[k] w) => (y) { y = Mul(x, w) }", w=np.int64([1, 2]))
    feed, options = {"x": np.int64([1, 10])}, onnxruntime.SessionOptions()
    assert ours.InferenceSession(model, options).run(None, feed)[0].tolist() == [1, 20]
    options.add_initializer("w", value)
    assert ours.InferenceSession(model, options).run(None, feed)[0].tolist() == [7, 90]

    stored, adapter, run_options = (
        onnxruntime.AdapterFormat(),
        onnxruntime.LoraAdapter(),
        onnxruntime.RunOptions(),
    )
    stored.set_parameters({"w": value})
    stored.export_adapter(str(tmp_path / "adapter"))
    adapter.Load(str(tmp_path / "adapter"))
    session = ours.InferenceSession(model)
    assert session.run(None, feed, run_options)[0].tolist() == [1, 20]
    run_options.add_active_adapter(adapter)
    assert session.run(None, feed, run_options)[0].tolist() == [7, 90]


def test_another_version_is_not_compiled_from_changed_external_data(tmp_path):
    text = "g (float[n] a, float[n] b) => (y) { s = Add(a, b) y = Mul(s, w) }"
    model = onnx.load_from_string(parse(text, w=np.float32([2])))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="data", size_threshold=0)
    session = ours.InferenceSession(tmp_path / "model.onnx")
    with relax.runtime.replacing(tmp_path / "data") as file:
        file.write(np.float32(3).tobytes())
    a = normal(3)
    agree(session.run(None, {"a": a, "b": a}), [4 * a])
    with pytest.raises(RelaxError, match="data' has changed"):
        session.run(None, {"a": a, "b": normal(1)})
