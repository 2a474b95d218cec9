"""Selection of the fastest back end that computes a network correctly on this machine."""
