"""The Source view's data: the code that ops came from, with its marks and times."""
