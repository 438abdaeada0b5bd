"""Typed settings for every command, composed by Hydra. Nothing here imports torch."""
