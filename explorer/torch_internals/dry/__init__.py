"""The changes to torch that make a card seem to be there. C++ sees meta tensors, and Python CUDA's."""
