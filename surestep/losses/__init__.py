"""How the model is called, and the losses that the engine computes or wraps itself.

caller.py turns a batch into a call of the model, and torch_losses.py adapts torch's own losses.

Most of the rest computes a language model's cross-entropy a few tokens at a time, and never holds all logits at once.
From the bottom up: linear.py has the arithmetic, chunked.py applies it to any output layer, hf_hooks.py puts that
into a transformers model's forward pass, and hf_caller.py decides when to, with the help of hf_inspection.py.

packing.py runs several examples in one row. probing.py runs trial forward passes, and then restores the random
generators and the modules' train or eval modes.
"""
