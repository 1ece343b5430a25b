"""Pretrained models and their adapters."""
