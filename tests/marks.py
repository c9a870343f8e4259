import pytest
import torch

# Seen to raise on torch 2.8 and to work from 2.14.
needs_newer_compile = pytest.mark.xfail(
    torch.__version__ < "2.14", reason="needs a newer torch.compile"
)
