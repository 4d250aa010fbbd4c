"""The entry module. Every start of Relax imports it, so it only says where things are."""

from relax.plugins import hookimpl

RELAX_API_VERSION = 1


@hookimpl
def relax_operators():
    return {"acme.snake": "relax_snake.activation:snake"}


@hookimpl
def relax_converters(frontend):
    return {"com.acme.Snake": "relax_snake.activation:from_onnx"} if frontend == "onnx" else None


@hookimpl
def relax_passes():
    return {"RecognizeSnake": "relax_snake.recognize:recognize_snake"}


@hookimpl
def relax_pipeline(pipeline):
    pipeline.add("prepare", "RecognizeSnake")
