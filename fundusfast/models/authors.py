"""Checkpoints of the CdCL authors' implementation."""

from collections.abc import Mapping

from torch import Tensor

from fundusfast.models.checkpoints import renamed

_RENAMES = {
    r"^module\.": "",
    r"^mhsa\.blocks\.(\d+)\.mhsa\.norm\.": r"correction.blocks.\1.norm1.",
    r"^mhsa\.blocks\.(\d+)\.mlp\.norm\.": r"correction.blocks.\1.norm2.",
    r"^mhsa\.blocks\.(\d+)\.(?:mhsa|mlp)\.": r"correction.blocks.\1.",
    r"^classifier_gap\.": "head.heads.0.",
    r"^classifier_lap\.": "head.heads.1.",
    r"^channel_att_fusion\.": "head.",
}


def from_cdcl_authors(state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Renames the head's keys to those of `ff.CdCL`. Other keys pass through, for `load_state_dict` to judge.

    The backbone's unused classifier is dropped, and the fusion score's bias, which the softmax cancels.
    The authors' weights expect images as `x / 255`.
    """
    return renamed(state_dict, _RENAMES, dropped=r"head\.fc2\.bias$|backbone\.classifier\.")
