"""The public ops, by family. Each checks its arguments and hands them to a backend."""
