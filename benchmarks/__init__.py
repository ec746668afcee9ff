"""Times the public ops beside their peers, and compiles them for a GPU without one."""
