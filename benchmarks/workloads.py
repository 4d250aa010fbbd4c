"""What is raced: a model at one batch and length."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from benchmarks.models import IMAGE, MODELS


@dataclass(frozen=True)
class Workload:
    """A model in `MODELS` and the sizes of its inputs. Image models have no length."""

    model: str
    batch: int = 1
    length: int = 0

    @property
    def name(self) -> str:
        return f"{self.model}:{self.batch}" + (f"x{self.length}" if self.length else "")


WORKLOADS = (
    Workload("minilm", 1, 16),
    Workload("minilm", 1, 128),
    Workload("minilm", 8, 64),
    Workload("bert", 1, 128),
    Workload("gpt2", 1, 64),
    Workload("resnet50", 1),
    Workload("mobilenetv2", 1),
    Workload("minilm-int8", 1, 128),
    Workload("smollm2", 1, 1),
)


def select(filters: list[str]) -> list[Workload]:
    """The workloads that the filters name, or all of `WORKLOADS` when there are none."""
    chosen = [workload for text in filters for workload in _matching(text)]
    return list(dict.fromkeys(chosen or WORKLOADS))


def _matching(text: str) -> list[Workload]:
    found = [w for w in WORKLOADS if fnmatchcase(w.name, text) or fnmatchcase(w.model, text)]
    if found:
        return found
    model, _, shape = text.partition(":")
    if model not in MODELS:
        raise ValueError(f"no workload matches '{text}'. The models are {', '.join(MODELS)}")
    sizes = shape.split("x")
    rank, form = (1, "BATCH") if MODELS[model].inputs == IMAGE else (2, "BATCHxLENGTH")
    if len(sizes) != rank or not all(size.isdecimal() and int(size) > 0 for size in sizes):
        raise ValueError(f"'{text}' needs positive sizes, as in {model}:{form}")
    return [Workload(model, *map(int, sizes))]
