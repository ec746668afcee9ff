"""Flash attention over packed or paged keys, and the write of new tokens into a paged cache.

`backends` lists what the dispatcher may choose. `inputs` says what a call computes, and `call`
gives its static sizes and tiles. `forward` runs `online` or `two_pass`, whose tiles `tuning`
chooses. `schedule` splits long keys, and `merge` joins them. `hopper/` has a faster kernel, and
`backward/` the vjp.
"""
