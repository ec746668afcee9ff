"""Inkling's QKVR preparation, which turns a fused projection into the operands of attention.

A row of the projection holds a token's queries, keys, values and relative features. One launch
normalises the queries, projects the features to relative logits, and convolves the keys and values
into the paged cache. `prepare` has the formulas, and `prepare_triton` the same kernel in Triton.
"""
