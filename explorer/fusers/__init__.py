"""What decides which ops share a kernel. Each folder is one `Fuser`, and `offered.py` lists them."""
