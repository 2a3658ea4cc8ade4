"""What to change. Each module finds one kind of fault, and prices the program with and without it."""
