"""Python source as programs. The source is interpreted node by node, and never executed."""
