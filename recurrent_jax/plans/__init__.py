"""Host planning: from the lengths, slots and pages of a batch to static-shape pytrees."""
