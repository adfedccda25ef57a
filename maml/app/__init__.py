"""The commands and their configs. No other package imports Hydra."""
