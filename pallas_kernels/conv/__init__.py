"""The causal depthwise convolution that precedes a recurrence."""
