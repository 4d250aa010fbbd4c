"""The CPU target of Relax, on llvmlite."""
