"""The default pipeline, which core and the plugins assemble together."""

from collections.abc import Callable

from relax import plugins
from relax.errors import PassError
from relax.transform.passes import Pass
from relax.transform.sequential import Sequential

STAGES = ("prepare", "offload", "simplify", "layout", "fuse", "lower")


class PipelineBuilder:
    """What the hook `relax_pipeline` edits. `target` is the target as given, with its options.

    Edits that name another pass wait until every plugin has added to the stages, so that they do not
    depend on the order of the plugins.
    """

    def __init__(self, target: object) -> None:
        self.target = target
        self._stages: dict[str, list[Pass | str]] = {stage: [] for stage in STAGES}
        self._edits: list[Callable[[Sequential], Sequential]] = []
        self._replacements: list[Callable[[Sequential], Sequential]] = []

    def add(self, stage: str, *passes: Pass | str) -> None:
        """Append passes to a stage: prepare, offload, simplify, layout, fuse or lower."""
        if stage not in STAGES:
            raise PassError(f"the pipeline has no stage {stage!r}. Its stages: {', '.join(STAGES)}")
        self._stages[stage] += Sequential(passes).passes

    def insert_before(self, name: str, *passes: Pass | str) -> None:
        """Put passes before the first pass called `name`."""
        self._edits.append(lambda pipeline: pipeline.insert_before(name, *passes))

    def insert_after(self, name: str, *passes: Pass | str) -> None:
        """Put passes after the first pass called `name`."""
        self._edits.append(lambda pipeline: pipeline.insert_after(name, *passes))

    def replace(self, name: str, *passes: Pass | str) -> None:
        """Put passes wherever `name` is listed."""
        self._replacements.append(lambda pipeline: pipeline.replace(name, *passes))

    def remove(self, name: str) -> None:
        """Take out every listing of `name`."""
        self.replace(name)

    def finish(self) -> Sequential:
        pipeline = Sequential([member for stage in self._stages.values() for member in stage])
        for edit in self._edits + self._replacements:
            pipeline = edit(pipeline)
        return pipeline


def default_pipeline(target: object) -> Sequential:
    """The passes that `relax.build` runs for a target, which is a `Target` or its text."""
    name = str(target).strip().partition(" ")[0]
    plugins.get_target(name)
    builder = PipelineBuilder(target)
    plugins.edit_pipeline(builder, name)
    return builder.finish()
