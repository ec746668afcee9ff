"""The gated RMSNorm that follows a recurrence."""
