"""The table of `default_collate`. torch documents both names, in a private module."""

from torch.utils.data._utils.collate import collate, default_collate_fn_map

__all__ = ["collate", "default_collate_fn_map"]
