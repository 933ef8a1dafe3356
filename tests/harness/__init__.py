"""What the tests use to run Ferrule and to talk to it."""
