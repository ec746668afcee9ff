"""The gated delta rule: KDA and Gated DeltaNet."""
