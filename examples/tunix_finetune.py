"""Fine-tunes the top layers of a Llama on a text file, in bfloat16, with Tunix's PeftTrainer."""

import argparse
import json
import pathlib
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from huggingface_hub import constants, snapshot_download
from metrax.logging import TensorboardBackend
from tokenizers import Tokenizer
from tunix.models.llama3 import model as llama
from tunix.models.llama3.params import create_model_from_safe_tensors
from tunix.sft import utils
from tunix.sft.metrics_logger import MetricsLoggerOptions
from tunix.sft.peft_trainer import PeftTrainer, TrainingConfig

import optax_discriminative as od

HELD_OUT_BATCHES = 8


def parse_arguments(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--text", type=pathlib.Path, help="a UTF-8 text file (default: Python's own help texts)")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name, or a directory")
    add("--layers", type=int, default=8, help="how many of the top layers train")
    add("--lr", type=float, default=1e-4, help="the peak rate of the top")
    add("--steps", type=int, default=40)
    add("--batch-size", type=int, default=2)
    add("--length", type=int, default=64, help="tokens in a sequence")
    add("--out", type=pathlib.Path, default="runs/tunix", help="a directory for TensorBoard's log")
    arguments = parser.parse_args(argv)
    if min(arguments.layers, arguments.steps, arguments.batch_size, arguments.length - 1) < 1:
        parser.error("--layers, --steps and --batch-size must be at least 1, and --length 2")
    return arguments


def download(model: str) -> pathlib.Path:
    if pathlib.Path(model).is_dir():
        return pathlib.Path(model)
    # The HTTP client overflows on a timeout of more than 24 days, which some proxies recommend.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 86_400)
    files = ["config.json", "tokenizer.json", "*.safetensors"]
    return pathlib.Path(snapshot_download(model, allow_patterns=files))


def load_model(directory: pathlib.Path) -> nnx.Module:
    saved = json.loads((directory / "config.json").read_text("utf-8"))
    if saved["model_type"] != "llama" or saved.get("rope_scaling"):
        raise SystemExit("--model must be a Llama without RoPE scaling, which Tunix's lacks.")
    config = llama.ModelConfig(
        num_layers=saved["num_hidden_layers"],
        vocab_size=saved["vocab_size"],
        embed_dim=saved["hidden_size"],
        hidden_dim=saved["intermediate_size"],
        num_heads=saved["num_attention_heads"],
        head_dim=saved.get("head_dim") or saved["hidden_size"] // saved["num_attention_heads"],
        num_kv_heads=saved["num_key_value_heads"],
        rope_theta=saved["rope_theta"],
        norm_eps=saved["rms_norm_eps"],
        weight_tying=saved["tie_word_embeddings"],
    )
    return create_model_from_safe_tensors(str(directory), config, dtype=jnp.dtype("bfloat16"))


def load_batches(
    directory: pathlib.Path, args: argparse.Namespace
) -> tuple[np.ndarray, np.ndarray]:
    """Shuffled batches to train on, and held-out ones from the end of the text."""
    try:
        text = args.text.read_text("utf-8-sig") if args.text else "\n".join(topics.values())
    except (OSError, UnicodeDecodeError) as error:
        raise SystemExit(f"--text must be a text file saved as UTF-8: {error}") from None
    text = "\n\n".join(dict.fromkeys(text.split("\n\n")))  # A repeat could leak into the held-out.
    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
    tokens = np.array(tokenizer.encode(text).ids)
    rows = tokens[: len(tokens) // args.length * args.length].reshape(-1, args.length)
    held_out = HELD_OUT_BATCHES * args.batch_size
    if len(rows) < 2 * held_out:
        needed = 2 * held_out * args.length
        raise SystemExit(f"The text has {len(tokens)} tokens, but {needed} are needed.")
    order = np.random.default_rng(0).permutation(len(rows) - held_out)
    train = rows[np.resize(order, (args.steps, args.batch_size))]
    return train, rows[-held_out:].reshape(HELD_OUT_BATCHES, args.batch_size, -1)


def model_inputs(tokens: jax.Array) -> dict[str, jax.Array]:
    mask = jnp.ones(tokens.shape, bool)
    return {
        "input_tokens": tokens,
        "input_mask": mask,
        "positions": utils.build_positions_from_mask(mask),
        "attention_mask": utils.make_causal_attn_mask(mask),
    }


def schedule_of(args: argparse.Namespace) -> optax.Schedule:
    return optax.warmup_cosine_decay_schedule(0, args.lr, args.steps // 10, args.steps)


def plain_trainer(
    model: nnx.Module, tx: optax.GradientTransformation, args: argparse.Namespace
) -> PeftTrainer:
    log_dir = str(args.out)
    only_tensorboard = {"custom_backend": [lambda: TensorboardBackend(log_dir, 1)]}
    logs = MetricsLoggerOptions(log_dir, backend_kwargs=only_tensorboard)
    config = TrainingConfig(
        eval_every_n_steps=args.steps, max_steps=args.steps, metrics_logging_options=logs
    )
    return PeftTrainer(model, tx, config).with_gen_model_input_fn(model_inputs)


def make_trainer(model: nnx.Module, args: argparse.Namespace) -> PeftTrainer:
    tx = od.finetune(
        schedule_of(args),
        layer_decay=0.9,
        weight_decay=0.01,
        clip_norm=1.0,
        frozen=od.below_depth(-args.layers - 1),  # The final norm has a depth of its own.
        record=True,
    )
    trainer = plain_trainer(model, tx, args)
    trainer.loss_fn = od.skip_frozen(trainer.loss_fn, tx)
    return trainer


def held_out_loss(trainer: PeftTrainer, batches: np.ndarray) -> float:
    _, evaluate = trainer.jit_train_and_eval_step()
    return float(np.mean([evaluate(batch)[0] for batch in batches]))


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    directory = download(args.model)
    train, held_out = load_batches(directory, args)
    trainer = make_trainer(load_model(directory), args)
    print(od.describe(trainer.optimizer, trainer.model, step=args.steps // 10 + 1))
    print(f"Held-out loss before: {held_out_loss(trainer, held_out):.3f}")
    trainer.train(train)
    print(f"Held-out loss after: {held_out_loss(trainer, held_out):.3f}")
    print(f"For the loss and the rate of each step, run: tensorboard --logdir {args.out}")


if __name__ == "__main__":
    main()
