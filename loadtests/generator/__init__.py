"""The open-loop load generator behind `locustfile.py` and `capacity.py`."""
