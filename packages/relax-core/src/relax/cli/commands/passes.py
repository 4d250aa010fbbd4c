"""`relax passes`."""

from typing import Annotated

import typer

from relax import transform
from relax.cli import options, output
from relax.errors import RelaxError
from relax.runtime import Target
from relax.transform.info import summary
from relax.transform.registry import get_factory

_Level = Annotated[int, typer.Option("--opt-level", "-O", min=0, metavar="N", help="The level to plan for.")]


def passes(target: options.Target = None, opt_level: _Level = 2, as_json: options.Json = False) -> None:
    """List the passes, and the plan by which a target runs them."""
    chosen = Target(target)
    plan = transform.default_pipeline(chosen).plan(transform.PassContext(opt_level))
    records = [_record(name) for name in transform.list_passes()]
    if as_json:
        steps = [{"name": step.transform.info.name, "reason": step.reason} for step in plan]
        output.print_json({"passes": records, "target": str(chosen), "opt_level": opt_level, "plan": steps})
        return
    rows = [(r["name"], "?" if r["opt_level"] is None else r["opt_level"], _details(r)) for r in records]
    output.print_table(("pass", "level", "purpose"), rows)
    print(f"\nThe plan for '{chosen}' at level {opt_level}:\n{plan}")


def _record(name: str) -> output.Record:
    record: output.Record = {"name": name, "opt_level": None, "required": [], "options": []}
    try:
        factory = get_factory(name)
    except RelaxError as error:
        return record | {"summary": f"broken: {error}"}
    record |= {"summary": summary(factory), "options": list(map(str, factory.options.values()))}
    info = factory.describe()
    return record if info is None else record | {"opt_level": info.opt_level, "required": info.required}


def _details(record: output.Record) -> str:
    lists = (("requires", record["required"]), ("options", record["options"]))
    return "\n".join(
        [record["summary"], *(f"  {title}: {', '.join(items)}" for title, items in lists if items)]
    )
