"""What is saved of each kind of object, and how it is made anew."""
