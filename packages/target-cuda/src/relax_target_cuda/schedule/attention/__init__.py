"""Attention: `tiled` for many queries, and `decoding` for few. `heads` has what they share.

Both use an *online softmax*, which sees each key once. It keeps the greatest logit so far, called the peak,
and sums of `exp(logit - peak)`. When the peak rises, the earlier sums are scaled down to match.
"""
