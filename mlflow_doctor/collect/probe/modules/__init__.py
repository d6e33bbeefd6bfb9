"""The models in the loop: which they are, their modes, and what runs between steps."""
