"""Reading the stages of learning off a curve, or off every curve of a sweep."""
