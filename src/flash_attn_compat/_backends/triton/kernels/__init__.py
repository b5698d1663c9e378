"""The code that runs on the GPU. Importing any of it imports Triton.

A tile's rows are the query heads that share one key head: row `r` is head `r % group` of query `r // group`.
"""
