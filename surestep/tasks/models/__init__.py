"""Loading pretrained models for the built-in tasks, with their heads and LoRA adapters, and uploading the result."""
