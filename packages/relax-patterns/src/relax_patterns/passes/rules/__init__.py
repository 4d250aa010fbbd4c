"""Tables of rewrite rules, from which the passes are put together."""
