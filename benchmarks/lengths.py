"""The batches of about 16,384 tokens that our workloads and the peers' share."""

LENGTHS = {
    "8x2k": [2048] * 8,
    "1x16k": [16384],
    "ragged": [1 + (i * 389) % 511 for i in range(64)],
}
