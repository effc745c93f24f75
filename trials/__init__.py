"""Running a baseline and its candidates: checking their outputs, and timing them."""
