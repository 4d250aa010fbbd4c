"""Schedules: from a kernel's formula to loops for a CPU. They know the machine, and no model."""
