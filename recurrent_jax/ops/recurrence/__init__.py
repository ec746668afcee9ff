"""What all recurrences share: their loops over tokens and chunks, and RecoverSSM."""
