"""A test that breaks its CUDA context, and one that needs it. test_mock_card.py runs them."""

import ctypes

import torch


def test_that_faults():
    torch.cuda.synchronize()
    ctypes.CDLL(None).mock_fault()


def test_that_comes_after():
    torch.cuda.synchronize()
