"""Writes tests/data/timm_reference.npz: a small ViT's weights after 20 steps of timm's optimizers.

It needs torch and timm, which the tests do not. Run it from the repository's root.
"""

import copy
import math

import numpy as np
import timm
import torch
from timm.optim import Lars, param_groups_layer_decay, param_groups_weight_decay

STEPS = 20


def train(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, pair: dict, peak: float
) -> None:
    """The gradient turns from one of a `pair` of arrays to the other, and the rate falls."""
    for step in range(STEPS):
        for group in optimizer.param_groups:
            group["lr"] = peak * (1 - step / STEPS) * group.get("lr_scale", 1.0)
        for name, param in model.named_parameters():
            param.grad = math.cos(step) * pair[name][0] + math.sin(step) * pair[name][1]
        optimizer.step()


def adamw(model: torch.nn.Module) -> torch.optim.Optimizer:
    groups = param_groups_layer_decay(
        model, 0.05, no_weight_decay_list=model.no_weight_decay(), layer_decay=0.75
    )
    return torch.optim.AdamW(groups)


def lars(model: torch.nn.Module, **options: bool) -> torch.optim.Optimizer:
    groups = param_groups_weight_decay(model, 0.05, no_weight_decay_list=model.no_weight_decay())
    for group in groups:
        group["always_adapt"] = group["weight_decay"] > 0
    return Lars(groups, momentum=0.9, trust_coeff=0.02, eps=1e-8, **options)


def main() -> None:
    torch.manual_seed(0)
    sizes = {"img_size": 4, "patch_size": 2, "embed_dim": 8, "num_heads": 2, "mlp_ratio": 1}
    # Average pooling, as in MAE and BEiT, names the last norm `fc_norm`. Were it `norm`, timm
    # would count it with the last block, and not with the head as they do.
    start = timm.models.VisionTransformer(num_classes=3, depth=3, global_pool="avg", **sizes)
    for param in start.parameters():
        torch.nn.init.normal_(param, std=0.5)
    pair = {name: torch.randn(2, *param.shape) for name, param in start.named_parameters()}
    results = {"start": start.state_dict()}
    for name, build, peak in [
        ("adamw", adamw, 0.02),
        ("lars", lars, 0.02),
        ("lars_nesterov_clip", lambda model: lars(model, nesterov=True, trust_clip=True), 0.02),
    ]:
        model = copy.deepcopy(start)
        train(model, build(model), pair, peak)
        results[name] = model.state_dict()
    names = list(pair)
    np.savez_compressed(
        "tests/data/timm_reference.npz",
        made_with=f"timm {timm.__version__}, torch {torch.__version__}",
        names=names,
        shapes=[",".join(map(str, pair[name].shape[1:])) for name in names],
        gradients=np.concatenate([pair[name].numpy().reshape(2, -1) for name in names], axis=1),
        **{
            key: np.concatenate([tensors[name].numpy().ravel() for name in names])
            for key, tensors in results.items()
        },
    )


if __name__ == "__main__":
    main()
