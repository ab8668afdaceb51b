"""Flash attention that follows the mesh."""

from meshift.attention.api import flash_attention

__all__ = ["flash_attention"]
