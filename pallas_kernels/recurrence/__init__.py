"""What Mamba-2 and the delta rule share: decode, RecoverSSM, checkpoints and their export."""
