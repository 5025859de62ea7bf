"""What the controller tells nodes about each other, and what they tell each other."""
