"""What Mamba-2 and the delta rule share: decode, RecoverSSM, checkpoints and their export.

Both keep a state S of `[rows, columns]` for each head. A row belongs to a channel of the values,
and a column to a channel of the keys. RecoverSSM is speculative decoding that keeps no state for
each draft token: `verify` records what each token would do to S, and `commit` replays the accepted
ones.
"""
