"""The table through which a plan reaches a kernel, and how programs share out its work."""
