"""Dependency resolution, judged by the plans alone."""

import random
from collections import Counter
from itertools import pairwise

import pytest

from relax.errors import PassError
from relax.transform import FixedPoint, PassContext, Sequential


def names(passes, **settings):
    return Sequential(passes).plan(PassContext(**settings)).names


def test_prerequisites_are_added_transitively_and_once(define):
    define("A"), define("B", ["A"]), define("C", ["A"])
    assert names([define("D", ["C", "B"]), define("E", ["B"])]) == list("ACBDE")


def test_a_prerequisite_listed_too_late_is_moved(define):
    a, b = define("A"), define("B", ["A"])
    assert names([b, a]) == list("AB")
    assert names([b, a, a]) == list("ABA")
    assert names([Sequential([b]), Sequential([a])]) == list("AB")


def test_explicit_repeats_run(define):
    a, b = define("A"), define("B", ["A"])
    assert names([a, a, b, b, a]) == list("AABBA")


def test_only_an_invalidated_prerequisite_runs_again(define):
    define("A")
    b, spoiler, bystander = define("B", ["A"]), define("X", invalidates=["A"]), define("Y")
    assert names([b, bystander, b]) == list("ABYB")
    assert names([b, spoiler, b]) == list("ABXAB")
    assert names([define("C", ["A", "X"])]) == list("AXAC")


def test_prerequisites_that_undo_each_other(define):
    define("A", invalidates=["B"]), define("B", invalidates=["A"])
    with pytest.raises(PassError, match="prerequisites of pass 'C' cannot all hold"):
        names([define("C", ["A", "B"])])


def test_a_loop_restores_what_its_later_members_invalidate(define):
    a, b, spoiler = define("A"), define("B", ["A"]), define("X", invalidates=["A"])
    assert names([a, FixedPoint([b])]) == list("AB")
    assert names([a, FixedPoint([b, spoiler])]) == list("AABX")


def test_levels(define):
    low, high = define("Low", opt_level=1), define("High", opt_level=3)
    assert names([high, low], opt_level=0) == []
    assert names([high, low]) == ["Low"]
    assert names([high, low], opt_level=3) == ["High", "Low"]
    assert names([high, low], required_pass=["High"]) == ["High", "Low"]
    assert names([high, low], disabled_pass=["Low"]) == []
    assert names([high, low, define("User", ["High"])]) == ["High", "Low", "User"]
    assert names([define("Skipped", ["Low"], opt_level=3)]) == []
    assert names([Sequential([low], opt_level=3)]) == []


def test_a_named_pipeline_can_be_required_and_disabled(define):
    group = Sequential([define("A"), define("B")], name="Group", required=[define("First").info.name])
    assert names([define("C", ["Group"])]) == ["First", "A", "B", "C"]
    assert names([group], disabled_pass=["Group"]) == []


def test_mistakes(define):
    define("Simplify")
    with pytest.raises(
        PassError, match="unknown pass 'Simplfy', which 'B' requires; did you mean 'Simplify'"
    ):
        names([define("B", ["Simplfy"])])
    with pytest.raises(PassError, match="'B' requires 'Simplify', which is disabled"):
        names([define("B", ["Simplify"])], disabled_pass=["Simplify"])
    define("P", ["Q"]), define("Q", ["R"]), define("R", ["P"])
    with pytest.raises(PassError, match="cycle: P -> Q -> R -> P"):
        names([define("Top", ["P"])])
    with pytest.raises(PassError, match="cycle: Self -> Self"):
        names([define("Self", ["Self"], opt_level=3)])
    with pytest.raises(PassError, match="cycle: Ring -> Ring"):
        Sequential(["Ring"], name="Ring").plan()


def test_strict_reports_what_it_would_have_mended(define):
    a, b, spoiler = define("A"), define("B", ["A"]), define("X", invalidates=["A"])
    assert Sequential([a, b], strict=True).plan().names == list("AB")
    for passes, problem in [
        ([b], "is not listed"),
        ([b, a], "is listed after"),
        ([a, spoiler, b], "'X' inv"),
    ]:
        with pytest.raises(PassError, match=f"'B' requires 'A', which {problem}"):
            Sequential(passes, strict=True).plan()


def test_the_plan_gives_reasons(define):
    define("A")
    late, b = define("Late"), define("B", ["A", "Late"])
    pipeline = Sequential(
        [b, late, define("X", invalidates=["A"]), FixedPoint([b]), define("Z", opt_level=3)]
    )
    assert str(pipeline.plan()).splitlines() == [
        "A            added: required by B",
        "Late         moved up: required by B",
        "B            listed",
        "X            listed",
        "fixed_point  listed, until nothing changes",
        "  A          run again for B: X invalidated it",
        "  B          listed",
        "(Z)          skipped: needs opt_level 3",
    ]


def test_editing_leaves_the_original(define):
    a, b, c = define("A"), define("B"), define("C")
    pipeline = Sequential([a, FixedPoint(["B"]), a])
    assert pipeline.append(c).plan().names == list("ABAC")
    assert pipeline.insert_before("B", c).plan().names == list("ACBA")
    assert pipeline.insert_after("A", c).plan().names == list("ACBA")
    assert pipeline.replace("A", b, c).plan().names == list("BCBBC")
    assert pipeline.remove("A").plan().names == list("B")
    assert pipeline.plan().names == list("ABA")
    with pytest.raises(PassError, match="lists no pass 'C'"):
        pipeline.remove("C")


def test_a_long_chain_of_prerequisites(define):
    chain = [f"P{i}" for i in range(1500)]
    for index, name in enumerate(chain):
        define(name, chain[index - 1 : index])
    assert names([chain[-1]]) == chain


@pytest.mark.parametrize("seed", range(60))
def test_random_dependency_graphs(define, seed):
    rng = random.Random(seed)
    order = [f"P{i}" for i in range(rng.randint(2, 12))]
    rng.shuffle(order)
    needs = {name: rng.sample(order[:i], rng.randint(0, min(i, 3))) for i, name in enumerate(order)}
    # Passes invalidate only those after them in `order`, so every set of prerequisites can be met.
    spoils = {n: [m for m in order[i + 1 :] if rng.random() < 0.15 * (seed % 2)] for i, n in enumerate(order)}
    for name in order:
        define(name, needs[name], invalidates=spoils[name])
    listed = rng.choices(order, k=rng.randint(1, 10))
    plan = Sequential(listed).plan()
    assert plan.names == Sequential(listed).plan().names

    valid = set()
    for step in plan:
        name = step.transform.info.name
        assert valid >= set(needs[name])
        assert step.reason == "listed" or name not in valid
        valid = valid - set(spoils[name]) | {name}
    reachable = set(listed)
    for name in reversed(order):
        if name in reachable:
            reachable.update(needs[name])
    assert set(plan.names) == reachable
    assert Counter(plan.names) >= Counter(listed)
    if not any(spoils.values()):
        assert Counter(plan.names) == Counter(listed) | Counter(reachable)


@pytest.mark.parametrize("seed", range(20))
def test_random_cycles_are_reported_by_a_real_path(define, seed):
    rng = random.Random(seed)
    order = [f"P{i}" for i in range(rng.randint(2, 9))]
    needs = {name: {order[i - 1], *rng.sample(order, 1)} for i, name in enumerate(order)}
    for name in order:
        define(name, sorted(needs[name]))
    with pytest.raises(PassError, match="cycle") as caught:
        names([rng.choice(order)])
    path = str(caught.value).partition(": ")[2].split(" -> ")
    assert path[0] == path[-1]
    assert all(second in needs[first] for first, second in pairwise(path))
