"""Public functions: they check arguments, choose a backend and define the gradient."""

from fundusfast.ops.adapter import eye_adapter, lora_proj_adapter
from fundusfast.ops.backend import use_backend
from fundusfast.ops.copula import copula_nll
from fundusfast.ops.lap import lap_flatten
from fundusfast.ops.lora import lora_linear, lora_qkv
from fundusfast.ops.ndtr import log_ndtr2

__all__ = [
    "copula_nll",
    "eye_adapter",
    "lap_flatten",
    "log_ndtr2",
    "lora_linear",
    "lora_proj_adapter",
    "lora_qkv",
    "use_backend",
]
