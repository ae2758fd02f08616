"""Timing a model, alone or against the peers that are installed."""
