"""Models on disk: the current format, migration, the Hub, model cards and Fast-DDPM's checkpoints."""
