"""Real Linux guests under QEMU, for the tests and the demo. Needs only the standard library."""
