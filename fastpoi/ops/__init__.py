"""The ops: argument checks, choice of back end and autograd, each with its PyTorch reference beside it."""
