"""Programs that show how to use the library. They are not installed with it."""
