"""CdCL and OU-CoViT, and their weights."""

from fundusfast.models.authors import from_cdcl_authors
from fundusfast.models.backbone import create_backbone
from fundusfast.models.both_eyes import BothEyes, BothEyesCNN
from fundusfast.models.cdcl import CdCL
from fundusfast.models.oucovit import OUCoViT
from fundusfast.models.peft_adapter import load_peft, save_peft

__all__ = [
    "BothEyes",
    "BothEyesCNN",
    "CdCL",
    "OUCoViT",
    "create_backbone",
    "from_cdcl_authors",
    "load_peft",
    "save_peft",
]
