"""The gated delta rule: KDA, with a gate for each channel, and Gated DeltaNet, with one a head."""
