"""The indexer of sparse MLA (DeepSeek-V3.2, arXiv:2512.02556): its scores, and their top k.

No array holds every score, so neither time nor memory depends on the page table's width. Workers
take equal shares of the keys that tiles of queries see (`schedule`). A worker fills a buffer with
scores (`scores`), prunes it to the best k (`top_k`), and goes on. A second kernel merges the tiles
whose keys went to several workers (`kernels`).
"""
