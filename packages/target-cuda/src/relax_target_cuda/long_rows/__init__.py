"""Sorts and scans in forms that many threads can work on for one row.

The operators' own loops give each row to one thread, which suits a CPU. These forms do more work, in a few
parallel loops over all elements. The pass in `rewriting` puts them in the operators' place.
"""
