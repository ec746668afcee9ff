"""GPU kernels and their launchers, on plain arrays.

This package is the implementation of `recurrent_jax`, which checks every argument before it gets
here. It has no public interface of its own.

Each family of kernels has a folder, whose `backends.py` lists its kernels and their limits, and is
the place to start reading. Where a family has them, `backward/` holds its vjp and `hopper/` its
Mosaic GPU kernels.

    attention/    flash attention over packed or paged keys, and cache writes
    mla/          multi-head latent attention, dense and sparse, on top of `attention`
    ssd/          Mamba-2's state-space recurrence
    delta/        the gated delta rule: Gated DeltaNet and KDA
    conv/         the short causal convolution
    qkvr/         the preparation of queries, keys, values and relative features
    norm/         the gated RMS norm

The families stand on toolkits, listed here from the highest to the lowest:

    recurrence/   what `ssd` and `delta` share: decode, verify, commit, checkpoints and export
    triton_lib/   the launcher and tile helpers of the Pallas kernels, which Triton compiles
    mosaic_lib/   the launcher, rings and wgmma helpers of the Hopper kernels
    batch/        the table that describes a ragged batch, and how workers share out its work
    common/       the device, versions, and arithmetic
"""
