#!/usr/bin/env python3
"""Write a tiny seeded model with each vision tower, and what transformers makes of two pictures.

Each folder has a checkpoint, `model.gguf` and `mmproj.gguf` from llama.cpp's converter, `ids.json`
with the prompt that the model's processor makes, and `logits.f32`: the first COLUMNS logits at the
SCORED positions before the prompt's last.

    PYTHONPATH=LLAMA_CPP:LLAMA_CPP/gguf-py tools/vision_fixtures.py \\
        crates/quantmill/tests/fixtures/vision
"""

import argparse
import importlib
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

Config = dict[str, Any]

SCORED, COLUMNS = 12, 32
# One is shrunk and the other enlarged.
PICTURES = {"wide.png": (150, 70), "tall.png": (23, 41)}
# The most tokens of a picture. No GGUF key holds it, so the tests state it too.
MOST_TOKENS = 70
PATCH = 4
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
TEXT = {
    "vocab_size": 288,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
}
# Heads of 24 need padding, as the published ones of 72 do.
TOWER = {"hidden_size": 48, "intermediate_size": 20, "patch_size": PATCH}
SIGLIP = TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2}
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}

QWEN_TOWER = TOWER | {
    "depth": 1,
    "num_heads": 2,
    "out_hidden_size": 32,
    "num_position_embeddings": 25,
    "deepstack_visual_indexes": [],
}
MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}
QWEN_TEXT = TEXT | {"rope_parameters": MROPE}
QWEN35_TEXT = TEXT | {
    "head_dim": 64,
    "layer_types": [LINEAR, FULL],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "rope_parameters": MROPE | {"partial_rotary_factor": 0.5},
}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
DEEPSTACK = {"hidden_size": 16, "num_heads": 1, "depth": 3, "deepstack_visual_indexes": [0, 2]}
GEMMA3_TEXT = TEXT | {"num_hidden_layers": 6, "sliding_window": 20, "query_pre_attn_scalar": 32}
GEMMA4_TEXT = TEXT | {
    "global_head_dim": 64,
    "sliding_window": 20,
    "layer_types": [SLIDING, FULL],
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
}
GEMMA4_SMALL_TEXT = GEMMA4_TEXT | {
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, FULL] * 2,
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": 288,
    "use_bidirectional_attention": None,
}
GEMMA4_TOWER = SIGLIP | {"num_key_value_heads": 2, "head_dim": 24, "position_embedding_size": 40}
CLIPPED = {"hidden_size": 32, "head_dim": 16, "use_clipped_linears": True}
UNIFIED = {"patch_size": PATCH, "mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 16}

# name: (model_type, text_config, vision_config, the other settings)
MODELS: dict[str, tuple[str, Config, Config, Config]] = {
    "smolvlm": ("idefics3", TEXT, SIGLIP | {"image_size": 16}, {"scale_factor": 2}),
    "gemma3": (
        "gemma3",
        GEMMA3_TEXT,
        SIGLIP | {"image_size": 48, "vision_use_head": False},
        {"mm_tokens_per_image": 36},
    ),
    "gemma4": ("gemma4", GEMMA4_TEXT, GEMMA4_TOWER | {"standardize": True}, {}),
    "gemma4-small": ("gemma4", GEMMA4_SMALL_TEXT, GEMMA4_TOWER | CLIPPED, {}),
    "gemma4-unified": (
        "gemma4_unified",
        # As in the published model, a picture fits in the window.
        GEMMA4_TEXT | {"sliding_window": 80},
        UNIFIED,
        {"audio_config": {"audio_embed_dim": 4}},
    ),
    "qwen3.5": ("qwen3_5", QWEN35_TEXT, QWEN_TOWER, {}),
    "qwen3-vl": ("qwen3_vl", QWEN_TEXT | {"num_hidden_layers": 3}, QWEN_TOWER | DEEPSTACK, {}),
    "qwen3-vl-moe": ("qwen3_vl_moe", QWEN_TEXT | EXPERTS, QWEN_TOWER | DEEPSTACK, {}),
}


def tokenizer_with(named: dict[str, str], others: list[str]) -> Any:
    """One token for each byte, and these control tokens."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: index for index, token in enumerate(alphabet)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|im_end|>", *named.values(), *others])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        extra_special_tokens=named,
    )


def template(marker: str) -> str:
    """Like SmolVLM's, it takes content only as a list of parts."""
    return (
        "{% for m in messages %}{{ m.role }}:{% for part in m.content %}"
        f"{{% if part.type == 'image' %}}{marker}"
        "{% else %}{{ part.text | trim }}{% endif %}"
        "{% endfor %}<|im_end|>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )


def processor_of(model_type: str) -> Any:
    if model_type == "idefics3":
        tiles = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
        others = ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *tiles]
        sizes = {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 16}}
        return transformers.Idefics3Processor(
            transformers.Idefics3ImageProcessor(**sizes),
            tokenizer_with({"image_token": "<image>"}, others),
            image_seq_len=4,
            chat_template=template("<image>"),
        )
    if model_type == "gemma3":
        named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
        return transformers.Gemma3Processor(
            transformers.Gemma3ImageProcessor(size={"height": 48, "width": 48}),
            tokenizer_with(named | {"image_token": "<image_soft_token>"}, []),
            image_seq_length=36,
            chat_template=template("<start_of_image>"),
        )
    if model_type.startswith("gemma4"):
        prefix = "Gemma4Unified" if model_type == "gemma4_unified" else "Gemma4"
        named = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
        named |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
        images = getattr(transformers, f"{prefix}ImageProcessor")
        return getattr(transformers, f"{prefix}Processor")(
            feature_extractor=getattr(transformers, f"{prefix}AudioFeatureExtractor")(),
            image_processor=images(patch_size=PATCH, max_soft_tokens=MOST_TOKENS),
            tokenizer=tokenizer_with(named, ["<|video|>"]),
            video_processor=getattr(transformers, f"{prefix}VideoProcessor")(),
            chat_template=template("<|image|>"),
        )
    cell = (2 * PATCH) ** 2
    size = {"shortest_edge": 64 * cell, "longest_edge": MOST_TOKENS * cell}
    others = ["<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
    return transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(patch_size=PATCH, size=size, **HALVES),
        tokenizer_with({"image_token": "<|image_pad|>"}, others),
        transformers.Qwen3VLVideoProcessor(),
        chat_template=template("<|vision_start|><|image_pad|><|vision_end|>"),
    )


def seeded(config: Any) -> Any:
    """Weights large enough for every part to matter, which bf16 and f16 both hold exactly."""
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(
        config, attn_implementation="eager"
    )
    for name, weight in model.state_dict().items():
        if name.endswith(("_min", "_max")):
            weight.uniform_(1.0, 2.0).mul_(-1.0 if name.endswith("_min") else 1.0)
        elif "position_embedding" in name or "pos_embed" in name:
            weight.normal_(0.0, 0.5)
        elif weight.ndim > 1:
            inputs = weight[0].numel() if weight.ndim > 3 else weight.shape[-1]
            weight.normal_(0.0, inputs**-0.5)
        elif name.endswith("k_norm.weight") and config.model_type.startswith("gemma4"):
            # Gemma 4 leaves the scale of its scores to this weight.
            weight.normal_(0.25, 0.05)
        else:
            weight.normal_(0.0 if name.endswith(("bias", "A_log")) else 1.0, 0.2)
        weight.copy_(((weight * 4096).round() / 4096).bfloat16())
    return model.eval()


def as_published(path: Path, model_type: str) -> None:
    """Undoes what transformers 5 saves in another layout than the published files have."""
    weights = {}
    for name, weight in load_file(path).items():
        if model_type == "gemma3":
            weights[name.replace("vision_tower.", "vision_tower.vision_model.")] = weight.clone()
        else:
            weights[name] = (weight.mT if ".experts." in name else weight).contiguous().clone()
    save_file(weights, path)


def convert(checkpoint: Path) -> None:
    """Runs llama.cpp's converter for the decoder, without its tokenizer, and for the tower."""
    conversion = importlib.import_module("conversion")
    config = json.loads((checkpoint / "config.json").read_text())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(shutil.copytree(checkpoint, Path(name) / "tiny"))
        # Gemma's converter cuts the embedding to the length of this list.
        stub = {"model": {"vocab": [""] * config["text_config"]["vocab_size"]}, "added_tokens": []}
        (folder / "tokenizer.json").write_text(json.dumps(stub))
        for file, is_tower in [("model.gguf", False), ("mmproj.gguf", True)]:
            architecture = config["architectures"][0]
            if config["model_type"] == "idefics3" and not is_tower:
                architecture = "VLlama3ForCausalLM"
            converter = conversion.get_model_class(architecture, mmproj=is_tower)
            converter.no_mtp = True
            model = converter(folder, gguf.LlamaFileType.MOSTLY_F16, checkpoint / file, eager=True)
            if not is_tower:
                model.set_vocab = model._set_vocab_none
            model.write()


def write(folder: Path, model_type: str, text: Config, vision: Config, others: Config) -> None:
    processor = processor_of(model_type)
    placeholder = {"image_token_id": processor.tokenizer.image_token_id}
    config = transformers.AutoConfig.for_model(
        model_type, text_config=dict(text), vision_config=dict(vision), **others
    )
    config.update(placeholder | {"tie_word_embeddings": model_type.startswith("gemma")})
    model = seeded(config)

    wide, tall = ({"type": "image", "image": Image.open(folder.parent / it)} for it in PICTURES)
    texts = [{"type": "text", "text": it} for it in ("Is ", " like ", "? Say why.")]
    chat = [{"role": "user", "content": [texts[0], wide, texts[1], tall, texts[2]]}]
    inputs = processor.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    logits = model(**inputs, use_cache=False).logits[0, -SCORED - 1 : -1, :COLUMNS]

    shutil.rmtree(folder, ignore_errors=True)
    model.bfloat16().save_pretrained(folder)
    processor.save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    as_published(folder / "model.safetensors", model_type)
    settings = json.loads((folder / "processor_config.json").read_text())
    for unused in ("video_processor", "feature_extractor"):
        settings.pop(unused, None)
    if model_type == "gemma3":
        # The converter reads it here, where the published files have it too.
        settings["image_processor"]["image_seq_length"] = settings["image_seq_length"]
    (folder / "processor_config.json").write_text(json.dumps(settings))
    convert(folder)
    for path in folder.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text())))
    (folder / "ids.json").write_text(json.dumps(inputs["input_ids"][0].tolist()))
    logits.numpy().astype("<f4").tofile(folder / "logits.f32")


def write_pictures(folder: Path) -> None:
    """Blocks of seeded colours, whose sharp edges tell one resampling filter from another."""
    random = np.random.default_rng(0)
    for name, (width, height) in PICTURES.items():
        blocks = random.integers(0, 256, (height // 5 + 1, width // 5 + 1, 3), dtype=np.uint8)
        Image.fromarray(blocks.repeat(5, 0).repeat(5, 1)[:height, :width]).save(folder / name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=MODELS, help="the models [default: all]")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    args.folder.mkdir(exist_ok=True)
    write_pictures(args.folder)
    for name in args.names:
        write(args.folder / name, *MODELS[name])


if __name__ == "__main__":
    main()
