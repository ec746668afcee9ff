"""Multi-head latent attention (MLA; DeepSeek-V2, arXiv:2405.04434), on top of `attention`.

The cache holds one latent for each token, which an up-projection turns into every head's key and
value. The *expanded* form does just that (`expanded`), and suits long prefills. The *absorbed* form
(`absorbed`) moves the projection onto the queries and the output (`absorb`), and attends to the
latents themselves, on Hopper with the kernel of `hopper/`. `indexer/` chooses sparse attention's
keys, and `sparse_rows` finds their cache rows.
"""
