"""Flash attention over packed or paged keys, and the write of new tokens into a paged cache.

`backends` lists what the dispatcher may choose. `inputs` says what a call computes, and `call`
gives its static sizes and tiles. `forward` shares the requests among `prefill`, `decode` and
`two_pass`, whose tiles `tuning` chooses. `hopper/` has a faster prefill, and `backward/` the vjp.
"""
