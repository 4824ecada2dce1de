"""Writes tests/data/tiny_*.npz: random tiny models of `transformers`, with their outputs.

It needs torch and transformers, which the tests do not. Run it from the repository's root.
"""

import pathlib
import tempfile

import numpy as np
import safetensors.numpy
import torch
import transformers

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}


def save(kind: str, model: torch.nn.Module, mean: list[float], std: list[float]) -> None:
    for name, param in model.named_parameters():
        is_gain = name.endswith("lambda1") or ("norm" in name and name.endswith("weight"))
        torch.nn.init.normal_(param, mean=float(is_gain), std=0.2)
    images = np.random.default_rng(0).integers(0, 256, (2, 12, 12, 3), np.uint8)
    pixels = torch.tensor((images / 255 - mean) / std).float().permute(0, 3, 1, 2)
    options = {"interpolate_pos_encoding": True} if kind == "vit" else {}
    with torch.no_grad():
        tokens = model.eval().base_model(pixels, **options).last_hidden_state.numpy()
    with tempfile.TemporaryDirectory() as directory:
        model.save_pretrained(directory)
        config = pathlib.Path(directory, "config.json").read_text()
        weights = safetensors.numpy.load_file(pathlib.Path(directory, "model.safetensors"))
    file = f"tests/data/tiny_{kind}.npz"
    np.savez_compressed(file, config=config, images=images, tokens=tokens, **weights)


def main() -> None:
    torch.manual_seed(0)
    dinov2 = transformers.Dinov2Config(image_size=28, mlp_ratio=2, **SIZES)
    save("dinov2", transformers.Dinov2Model(dinov2), [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    vit = transformers.ViTConfig(image_size=8, intermediate_size=32, **SIZES)
    save("vit", transformers.ViTForImageClassification(vit), [0.5] * 3, [0.5] * 3)


if __name__ == "__main__":
    main()
