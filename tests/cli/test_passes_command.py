from relax import transform


def test_it_lists_the_passes_and_the_plan(relax_command):
    outcome = relax_command("passes --target numpy")
    assert outcome.status == 0
    table, plan = outcome.out.split("\nThe plan for 'numpy' at level 2:\n")
    assert "options: fuse_opt_level: int = -1, max_depth: int = 256" in table
    assert plan.strip() == str(transform.default_pipeline("numpy").plan())


def test_json_follows_the_level(relax_command):
    result = relax_command("passes -t numpy -O 0 --json").json()
    records = {record["name"]: record for record in result["passes"]}
    assert list(records) == transform.list_passes()
    assert (records["FuseOps"]["opt_level"], records["FuseOpsByPattern"]["opt_level"]) == (1, 0)
    planned = [step["name"] for step in result["plan"]]
    assert "LegalizeOps" in planned
    assert "FuseOps" not in planned


def test_an_unknown_target(relax_command):
    assert "did you mean 'numpy'" in relax_command("passes --target nunpy").error()
