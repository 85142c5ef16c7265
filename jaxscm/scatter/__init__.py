"""How real runs scatter about a curve in a finite dimension: the linear noise approximation."""
