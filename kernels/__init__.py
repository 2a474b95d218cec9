"""Triton kernels, each beside the function that allocates its results and launches it.

They know nothing of autograd or of networks. Images are contiguous and channels last: (N, H, W, C).
"""
