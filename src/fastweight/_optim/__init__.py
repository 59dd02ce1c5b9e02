"""Optimizers, schedules, clipping and precision."""
