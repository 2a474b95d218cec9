"""Implementations of the ops. Each is imported when it is first selected."""
