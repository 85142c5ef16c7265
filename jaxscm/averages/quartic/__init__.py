"""The average of four fields behind the η² term, ⟨F G⟩ with F = g′ g′ and G = g g.

⟨F⟩ and ⟨G⟩ are averages of pairs and already known. Except for erf's closed form, the methods
here therefore supply only the covariance of F and G.
"""
