"""From formulas to loop programs over blocks and threads."""
