"""A problem as the solver sees it. `base.py` is the seam, and knows nothing of the model."""
