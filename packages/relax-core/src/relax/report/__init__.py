"""One web page that shows what the compiler made of a model, and where its time goes."""

from relax.report.page import explain

__all__ = ["explain"]
