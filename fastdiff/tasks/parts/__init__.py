"""The parts that tasks are composed of."""
