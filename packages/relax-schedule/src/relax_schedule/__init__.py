"""Schedules that users write, and the search for faster ones. Reach them through `relax.schedule`.

A `schedule.Schedule` holds a kernel as a `tree` of loops, which `loop_steps` and `block_steps` change. It
records each step in a `trace`, and `writing` turns the tree into a loop program.

`measuring` is `relax.tune`. It learns from `survey` what each kernel has to tune, and from `search` which
schedule to time next.
"""
