"""Readers of whole models' checkpoints. `dlrm.py` is the way in for those that PyTorch saved."""
