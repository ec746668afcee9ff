"""The toolkit of the Hopper kernels, on Mosaic GPU. Importing a module here imports Mosaic.

A kernel is written for a warpgroup: four warps of 32 lanes, which run one wgmma together. It keeps
its data in registers, in shared memory (smem) and in global memory (gmem), in these forms:

  tile      64 rows in a warpgroup's registers, laid out as wgmma's accumulator (`fragments`).
  column    One value for each row of a tile, held by the threads that hold that row.
  fragment  One thread's part of a tile or of a column.
  block     The 16 rows of a tile that one warp holds (`mma`).
  operand   A 16-bit matrix in smem, swizzled so that TMA can write it and wgmma can read it.
  strip     64 columns of an operand, which make rows of 128 bytes (`operands`).
  ring      Slots in smem, with mbarriers, through which a producer feeds consumers (`ring`).

Where Pallas has no instruction there is inline PTX (`ptx`). Each such function has a twin in plain
`jax.numpy` for the interpreter, under `if not compiling_mosaic()`, which also shows what the PTX
computes.
"""
