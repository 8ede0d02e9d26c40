"""CdCL and OU-CoViT, and their weights."""

from fundusfast.models.authors import from_cdcl_authors
from fundusfast.models.both_eyes import BothEyes, BothEyesCNN
from fundusfast.models.cdcl import CdCL
from fundusfast.models.oucovit import OUCoViT

__all__ = ["BothEyes", "BothEyesCNN", "CdCL", "OUCoViT", "from_cdcl_authors"]
