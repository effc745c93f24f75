"""The work of PyTorch's operators: operations, bytes, and the least time that the hardware allows."""
