"""What several test files use."""

from collections import Counter

import timm
import torch
from timm.models._efficientnet_builder import decode_arch_def

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def small_vit(**options):
    options = {"img_size": 32, "patch_size": 8, "embed_dim": 24, "depth": 2, "num_heads": 2, "num_classes": 0} | options
    return timm.models.VisionTransformer(**options)


def small_cnn():
    return timm.create_model("test_efficientnet", num_classes=0, drop_path_rate=0.2)


def small_efficientnet(stages=("ds_r1_k3_s1_c8_se0.25", "ir_r2_k5_s2_e3_c16_se0.25"), **options):
    options = {"num_classes": 3, "num_features": 24, "stem_size": 16, "drop_path_rate": 0.5} | options
    options = {"act_layer": torch.nn.SiLU, "pad_type": "same"} | options
    return timm.models.EfficientNet(decode_arch_def([[stage] for stage in stages]), **options)


def perturbed(model):
    """Moves what trains off its starting point, where LoRA and the adapters do nothing."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.05 * torch.randn_like(parameter))
    return model


def op_calls(function):
    """How often each of our ops runs."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    functions = {"VitBlock": "fundusfast::vit_block", "MBConvBlock": "fundusfast::mbconv"}
    names = [functions.get(event.name, event.name) for event in profile.events()]
    return Counter(name.removeprefix("fundusfast::") for name in names if name.startswith("fundusfast::"))


def outputs_and_gradients(model, *inputs):
    torch.manual_seed(1)
    model.zero_grad()
    out = model(*inputs)
    out = torch.cat(out, 1) if isinstance(out, tuple) else out
    out.square().sum().backward()
    return out.detach(), {name: p.grad.clone() for name, p in model.named_parameters() if p.requires_grad}
