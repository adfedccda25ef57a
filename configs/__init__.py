"""The YAML configs, installed as ``maml.configs``."""
